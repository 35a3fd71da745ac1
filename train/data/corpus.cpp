#include "flashtape/train/data/corpus.h"

#include <atomic>

#include "flashtape/core/files/output.h"
#include "flashtape/train/data/data_files.h"
#include "flashtape/train/data/data_source.h"
#include "flashtape/train/data/row_meaning.h"

namespace ft {
namespace {

using namespace detail;
namespace fs = std::filesystem;

// Reads the text of one file's rows.
struct RowDocuments {
  // A wrong name for the field must not take a whole corpus to show.
  static constexpr int64_t kMostRowsBeforeTheField = 10'000;

  void read(DataSource& source, const std::function<void(std::string_view, const RowPlace&)>& on_document) {
    struct Document {
      std::string text, complaint;  // if it lacks the field
    };
    std::string first_complaint;
    std::atomic<bool> has_field = false;
    int64_t rows = 0;
    const auto make = [&](Row row, int thread) {
      RowMeaning meaning(std::move(row), options, source.has_only_text());
      if (meaning.has(RowMeaning::text) && !has_field) has_field = true;
      Document document{meaning.take_text(), has_field ? "" : complaint_about(meaning)};
      meaning.add_fields_to(uses[thread]);
      return document;
    };
    source.read_rows(make, [&](const Document& document, const RowPlace& place) {
      without_text += document.text.empty() ? 1 : 0;
      if (first_complaint.empty())
        first_complaint = join("cannot use ", place.to_string(), ": ", document.complaint);
      require(has_field || ++rows < kMostRowsBeforeTheField, first_complaint);
      on_document(document.text, place);
    });
    require(has_field || rows == 0, first_complaint);
  }

  std::string field() const { return options.columns.contains("text") ? options.columns.at("text") : "text"; }
  std::string complaint_about(const RowMeaning& row) const {
    return join("it has no field '", field(), "'. ",
                row.is_chat()
                    ? "It is a chat, and chats are neither mixed with text nor written to token files. "
                    : "",
                row.advice());
  }

  const TextOptions& options;
  std::vector<FieldUse> uses = std::vector<FieldUse>(thread_count());
  int64_t without_text = 0;
};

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
    require(amount > 0 || options_.rules <= DataRules::tail_held_out, path, " is named as data, but ", lack,
            "; leave it out");
}

void Corpus::keep_pipes() const {
  for (const Path& file : files_) {
    InputFile kept = input(file);
    kept.keep();
    if (kept.copy) kept_[file] = std::make_shared<InputFile>(kept);
  }
}

InputFile Corpus::input(const Path& file) const { return kept_.contains(file) ? *kept_.at(file) : file; }

void Corpus::read(bool end_of_text, const std::function<void(std::string_view)>& on_piece) const {
  read_joined(end_of_text ? kEndOfText : "", "reading", on_piece);
}

void Corpus::read_joined(std::string_view separator, const char* activity,
                         const std::function<void(std::string_view)>& on_piece) const {
  constexpr size_t kPieceBytes = 16 << 20;
  std::string piece;
  size_t bytes = 0;
  bool first = true;
  read_documents([&](std::string_view document, const RowPlace& place) {
    if (piece.size() >= kPieceBytes) {
      on_piece(piece);
      if (options_.on_progress)
        options_.on_progress(join(activity, " text  ", memory::format_bytes(bytes += piece.size()), "  file ",
                                  sizes_.size(), " of ", files_.size()));
      piece.clear();
    }
    if (!std::exchange(first, false)) piece += separator;
    piece += document;
    if (place.number > 0 && separator.empty() && !document.ends_with('\n')) piece += '\n';
  });
  on_piece(piece);
}

void Corpus::read_documents(const std::function<void(std::string_view, const RowPlace&)>& on_document) const {
  require(!is_tokens_, files_[0].string(), " is a token file, where text is needed");
  sizes_.clear();
  const auto add = [&](std::string_view document, const RowPlace& place) {
    sizes_.back() += std::ssize(document);
    if (!document.empty()) on_document(document, place);
  };
  const bool names_field = options_.columns.contains("text") && options_.rules > DataRules::first_release;
  RowDocuments rows{options_};
  std::string plain_text_note;
  for (const Path& file : files_) {
    sizes_.push_back(0);
    DataSource source(
        input(file), options_,
        names_field ? DataSource::Otherwise::json_if_it_starts_so : DataSource::Otherwise::text);
    if (source.has_rows()) {
      rows.read(source, add);
      continue;
    }
    std::error_code ignored;
    require(!names_field || fs::is_regular_file(file, ignored), "a field of each row is named, and ",
            file.string(),
            " does not start like JSON. A pipe of another format needs a name with that format's extension");
    const std::string text = source.read_text();
    if (plain_text_note.empty() && names_field)
      plain_text_note =
          "The name of the text's field has no effect on " + file.string() + ", which is read as plain text";
    if (plain_text_note.empty() && starts_like_json(text))
      plain_text_note =
          file.string() +
          " looks like JSON Lines, but is read as plain text; --text-field NAME reads one field of it";
    add(text, {file});
  }
  if (options_.on_note && !std::exchange(has_noted_, true)) {
    for (const FieldUse& use : std::span(rows.uses).subspan(1)) rows.uses[0].add(use);
    if (rows.uses[0].has_unused()) options_.on_note(rows.uses[0].describe());
    if (!plain_text_note.empty()) options_.on_note(plain_text_note);
    if (rows.without_text > 0)
      options_.on_note(join("Skipped ", rows.without_text, rows.without_text == 1 ? " row" : " rows",
                            " with no text in '", rows.field(), "'"));
  }
  if (allows_no_text_) return;
  require(std::ranges::max(sizes_) > 0,
          files_.size() == 1 ? files_[0].string() + " is empty" : "the data files are all empty");
  require_data_from_each_path(sizes_, "has no text");
}

std::string Corpus::text(bool end_of_text) const {
  std::string result;
  read(end_of_text, [&](std::string_view piece) { result += piece; });
  return result;
}

void Corpus::encode(const Tokenizer& tokenizer, const std::function<void(std::vector<int32_t>)>& on_ids,
                    int64_t* dropped) const {
  constexpr std::string_view kNotUtf8 = "\xFF";
  const bool keeps_documents_apart = tokenizer.end_of_text() || tokenizer.start_token();
  read_joined(keeps_documents_apart ? kNotUtf8 : "", "encoding", [&](std::string_view piece) {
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
  std::vector<Dataset> pieces;
  encode(
      *tokenizer, [&](std::vector<int32_t> ids) { pieces.emplace_back(std::move(ids)); }, dropped);
  return Dataset::joined(std::move(pieces));
}

}  // namespace ft
