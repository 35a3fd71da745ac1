#include "flashtape/train/data/corpus.h"

#include "flashtape/core/files/output.h"
#include "flashtape/train/data/data_files.h"
#include "flashtape/train/data/text_source.h"

namespace ft {
namespace {

using namespace detail;
namespace fs = std::filesystem;

// For a file that is not JSON Lines, though a field was named. A table or a pipe was surely meant to have
// that field.
void refuse_if_it_should_have_fields(const Path& file) {
  std::error_code ignored;
  require(!has_extension(file, {".csv", ".tsv"}) && fs::is_regular_file(file, ignored),
          "--text-field names a field of JSON Lines, and ", file.string(),
          " is not that. Convert it to JSON Lines, or leave it out of --data");
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, TextOptions options) : options_(std::move(options)) {
  require(!paths.empty(), "there is no data: name some files with --data");
  for (const std::string& path : paths) {
    require(!path.empty(), "a path of the data is empty");
    std::error_code ignored;
    const size_t first = files_.size();
    fs::is_directory(path, ignored) ? add_folder(path) : files_.push_back(path);
    for (const Path& file : std::span(files_).subspan(first)) named_as_[file] = path;
  }
  is_tokens_ = is_token_file(files_[0]);
  for (const Path& file : files_) {
    require(is_token_file(file) == is_tokens_, "the data mixes text and token files, as ", files_[0].native(),
            " and ", file.native(), "; name files of one kind");
    if (is_tokens_) Transaction::finish(file);
  }
}

void Corpus::add_folder(const Path& folder) {
  const FolderListing listing = list_folder(folder, options_);
  files_.insert(files_.end(), listing.data.begin(), listing.data.end());
  skipped_.insert(skipped_.end(), listing.skipped.begin(), listing.skipped.end());
}

std::vector<Path> Corpus::leave_out(const std::function<bool(const Path&)>& unwanted) {
  std::vector<Path> kept, left_out;
  for (const Path& file : files_) (unwanted(file) ? left_out : kept).push_back(file);
  if (kept.empty()) return {};
  files_ = kept;
  return left_out;
}

void Corpus::require_data_from_each_path(const std::vector<int64_t>& amounts, std::string_view lack) const {
  std::map<std::string, int64_t> of_each_path;
  for (size_t i = 0; i < files_.size(); ++i) of_each_path[named_as_.at(files_[i])] += amounts[i];
  for (const auto& [path, amount] : of_each_path)
    require(amount > 0 || options_.allows_empty_paths, path, " is named as data, but ", lack,
            "; leave it out");
}

void Corpus::read(bool end_of_text, const std::function<void(std::string_view)>& on_piece) const {
  read_joined(end_of_text ? kEndOfText : "", on_piece);
}

void Corpus::read_joined(std::string_view separator,
                         const std::function<void(std::string_view)>& on_piece) const {
  constexpr size_t kPieceBytes = 16 << 20;
  std::string piece;
  bool first = true;
  read_documents([&](std::string_view document, const RowPlace& place) {
    if (piece.size() >= kPieceBytes) on_piece(std::exchange(piece, ""));
    if (!std::exchange(first, false)) piece += separator;
    piece += document;
    if (place.number > 0 && separator.empty() && !document.ends_with('\n')) piece += '\n';
  });
  on_piece(piece);
}

void Corpus::read_documents(const std::function<void(std::string_view, const RowPlace&)>& on_document) const {
  require(!is_tokens_, files_[0].string(), " is a token file, where text is needed");
  bool has_text = false;
  sizes_.clear();
  const auto add = [&](std::string_view document, const RowPlace& place) {
    has_text = has_text || !document.empty();
    sizes_.back() += std::ssize(document);
    if (!document.empty()) on_document(document, place);
  };
  int64_t rows_without_text = 0;
  std::string plain_text_note;
  for (const Path& file : files_) {
    sizes_.push_back(0);
    TextSource source(file, options_);
    if (is_json_lines(file) || (options_.json_by_content && starts_like_json(source.start()))) {
      rows_without_text += source.read_rows(add);
      continue;
    }
    if (options_.json_by_content) refuse_if_it_should_have_fields(file);
    const std::string text = source.read_text();
    if (plain_text_note.empty() && options_.json_by_content)
      plain_text_note = "--text-field has no effect on " + file.string() + ", which is read as plain text";
    if (plain_text_note.empty() && starts_like_json(text))
      plain_text_note =
          file.string() +
          " looks like JSON Lines, but is read as plain text; --text-field NAME reads one field of it, and "
          "--chat-format NAME reads it as chats";
    add(text, {file});
  }
  if (options_.on_note && !plain_text_note.empty()) options_.on_note(plain_text_note);
  if (options_.on_note && rows_without_text > 0)
    options_.on_note(join("Skipped ", rows_without_text, rows_without_text == 1 ? " row" : " rows",
                          " with no text in '", options_.text_field, "'"));
  require(has_text, files_.size() == 1 ? files_[0].string() + " is empty" : "the data files are all empty");
  require_data_from_each_path(sizes_, "has no text");
}

std::string Corpus::text(bool end_of_text) const {
  std::string result;
  read(end_of_text, [&](std::string_view piece) { result += piece; });
  return result;
}

void Corpus::encode(const Tokenizer& tokenizer,
                    const std::function<void(const std::vector<int32_t>&)>& on_ids, int64_t* dropped) const {
  constexpr std::string_view kNotUtf8 = "\xFF";
  const bool keeps_documents_apart = tokenizer.end_of_text() || tokenizer.start_token();
  read_joined(keeps_documents_apart ? kNotUtf8 : "", [&](std::string_view piece) {
    std::vector<std::string_view> documents;
    for (size_t at = 0; at <= piece.size(); at += documents.back().size() + 1)
      documents.push_back(piece.substr(at, piece.find(kNotUtf8, at) - at));
    on_ids(tokenizer.encode_documents(documents, dropped));
  });
}

Dataset Corpus::dataset(const std::optional<Tokenizer>& tokenizer, int vocab, int64_t* dropped) const {
  if (is_tokens_) {
    std::vector<TokenFile> shards;
    shards.reserve(files_.size());
    sizes_.clear();
    for (const Path& file : files_) {
      sizes_.push_back(shards.emplace_back(file, vocab, options_.token_bits).size());
      const Path own = tokenizer_path_of(file);
      if (!tokenizer || !present(own) || read_small_file(own) == tokenizer->json()) continue;
      require(Tokenizer::load(own).agrees_with(*tokenizer), file.string(),
              " was made with another tokenizer, ", own.string(), "; tokenize all the data with one");
    }
    require_data_from_each_path(sizes_, "has no tokens");
    return Dataset::of_files(std::move(shards));
  }
  if (!tokenizer)
    fail("the model has no tokenizer to read ", files_[0].string(), " with; name one with --tokenizer");
  std::vector<int32_t> tokens;
  const auto append = [&](const std::vector<int32_t>& ids) {
    tokens.insert(tokens.end(), ids.begin(), ids.end());
  };
  encode(*tokenizer, append, dropped);
  return Dataset(std::move(tokens));
}

}  // namespace ft
