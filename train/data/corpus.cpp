#include "flashtape/train/data/corpus.h"

#include <set>

#include "flashtape/models/files/foreign.h"
#include "flashtape/models/files/output.h"
#include "flashtape/train/data/text_source.h"

namespace ft {
namespace {

using namespace detail;
namespace fs = std::filesystem;

std::string lowercase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// The extension that says what a file holds is the one before that of its compression.
bool has_extension(const Path& path, std::initializer_list<std::string_view> extensions) {
  const std::string extension = lowercase((is_compressed(path) ? path.stem() : path).extension());
  return std::ranges::find(extensions, extension) != extensions.end();
}

bool is_token_file(const Path& path) { return has_extension(path, {".bin"}); }
bool is_json_lines(const Path& path) { return has_extension(path, {".jsonl", ".ndjson", ".json"}); }
// Such files in a folder most often describe its data.
bool is_plain_json(const Path& path) { return has_extension(path, {".json"}) && !is_compressed(path); }

// A file that says it is text is never skipped: it is read, or its error is shown.
bool is_clutter(const Path& path, const TextOptions& options) {
  if (is_plain_json(path) || has_extension(path, {".parquet", ".arrow"})) return true;
  if (has_extension(path, {".txt"}) || is_json_lines(path) || (is_token_file(path) && !is_compressed(path)))
    return false;
  std::string start;
  InputStream(path).read(start, 4096);
  if (const ForeignFormat* format = foreign_format(start); format != nullptr && format->decodes_as_text)
    return true;
  const bool wide =
      options.encoding.find("16") != std::string::npos || options.encoding.find("32") != std::string::npos;
  return !wide && TextReader::marked_encoding(start).empty() && start.find('\0') != std::string::npos;
}

bool describes_its_folder(const Path& path) {
  const std::string name = lowercase(path.stem());
  return name == "readme" || name == "license" || name == "licence" || name == "citation";
}

uintmax_t size_of_files(std::span<const Path> files) {
  uintmax_t bytes = 0;
  for (const Path& file : files) bytes += fs::is_regular_file(file) ? fs::file_size(file) : 0;
  return bytes;
}

// Refuses a folder whose data is in the files that were skipped, as that of a downloaded dataset often is.
void require_readable_data(const Path& folder, std::span<const Path> found, std::span<const Path> skipped) {
  const bool has_data = !std::ranges::all_of(found, describes_its_folder);
  std::vector<Path> tables;
  std::ranges::copy_if(skipped, std::back_inserter(tables), [](const Path& file) {
    return has_extension(file, {".parquet", ".arrow"});
  });
  if (has_data && size_of_files(tables) <= size_of_files(found)) return;
  const std::string problem =
      join("the folder ", folder.string(), " has ", has_data ? "little" : "no", " text to read");
  for (const Path& file : has_data ? std::span<const Path>(tables) : skipped) {
    if (!fs::is_regular_file(file)) continue;
    std::string start;
    InputStream(file).read(start, 512);
    explaining(problem, [&] { refuse_foreign(file, start); });
  }
  if (!tables.empty())
    fail(problem, ": ", tables[0].string(), " is a Parquet or Arrow table. Convert it to JSON Lines");
  if (const auto json = std::ranges::find_if(skipped, is_plain_json); json != skipped.end())
    fail(problem, ": a .json file, such as ", json->string(), ", is read only when it is named");
  require(!found.empty(), "the folder ", folder.string(), " has no text, JSON Lines or token files");
}

// For a file that is not JSON Lines, though a field was named. A table or a pipe was surely meant to have
// that field.
void refuse_if_it_should_have_fields(const Path& file) {
  std::error_code ignored;
  require(!has_extension(file, {".csv", ".tsv"}) && fs::is_regular_file(file, ignored),
          "--text-field names a field of JSON Lines, and ", file.string(),
          " is not that. Convert it to JSON Lines, or leave the flag out to read all of it as text");
}

}  // namespace

bool detail::is_compressed(const Path& path) {
  static const std::set<std::string> kExtensions{".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4"};
  return kExtensions.contains(lowercase(path.extension()));
}

Corpus::Corpus(const std::vector<std::string>& paths, TextOptions options) : options_(std::move(options)) {
  require(!paths.empty(), "there is no data: name some files with --data");
  for (const std::string& path : paths) {
    require(!path.empty(), "a path of the data is empty");
    std::error_code ignored;
    fs::is_directory(path, ignored) ? add_folder(path) : files_.push_back(path);
  }
  is_tokens_ = is_token_file(files_[0]);
  for (const Path& file : files_) {
    require(is_token_file(file) == is_tokens_, "the data mixes text and token files, as ", files_[0].native(),
            " and ", file.native(), "; name files of one kind");
    if (is_tokens_) Transaction::finish(file);
  }
}

void Corpus::add_folder(const Path& folder) {
  std::vector<Path> found, skipped;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
      const Path& path = entry->path();
      if (path.filename().native().starts_with('.') || present(path / kRunLock)) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file() && !path.native().ends_with(".tokenizer.json")) {
        (is_clutter(path, options_) ? skipped : found).push_back(path);
      } else if (entry->is_symlink()) {  // to a folder, or to nothing
        skipped.push_back(path);
      }
    }
    std::ranges::sort(found);
    std::ranges::sort(skipped);
    require_readable_data(folder, found, skipped);
  } catch (const fs::filesystem_error& error) {
    fail("cannot list ", (error.path1().empty() ? folder : error.path1()).string(), ": ",
         error.code().message());
  }
  files_.insert(files_.end(), found.begin(), found.end());
  skipped_.insert(skipped_.end(), skipped.begin(), skipped.end());
}

std::vector<Path> Corpus::leave_out(const std::function<bool(const Path&)>& unwanted) {
  std::vector<Path> kept, left_out;
  for (const Path& file : files_) (unwanted(file) ? left_out : kept).push_back(file);
  if (kept.empty()) return {};
  files_ = kept;
  return left_out;
}

void Corpus::read(bool end_of_text, const std::function<void(std::string_view)>& on_piece) const {
  constexpr size_t kPieceBytes = 16 << 20;
  require(!is_tokens_, files_[0].string(), " is a token file, where text is needed");
  std::string piece;
  bool first = true;
  const auto add = [&](std::string_view document) {
    if (document.empty()) return;
    if (piece.size() >= kPieceBytes) on_piece(std::exchange(piece, ""));
    if (!std::exchange(first, false) && end_of_text) piece += kEndOfText;
    piece += document;
  };
  int64_t rows_without_text = 0;
  std::string plain_text_note;
  for (const Path& file : files_) {
    TextSource source(file, options_);
    if (is_json_lines(file) || (options_.json_by_content && starts_like_json(source.start()))) {
      rows_without_text += source.read_rows([&](std::string_view document) {
        add(document);
        if (!end_of_text && !document.empty() && !document.ends_with('\n')) piece += '\n';
      });
      continue;
    }
    if (options_.json_by_content) refuse_if_it_should_have_fields(file);
    const std::string text = source.read_text();
    if (plain_text_note.empty() && options_.json_by_content)
      plain_text_note = "--text-field has no effect on " + file.string() + ", which is read as plain text";
    if (plain_text_note.empty() && starts_like_json(text))
      plain_text_note =
          file.string() +
          " looks like JSON Lines, but is read as plain text; --text-field NAME reads one field of it";
    add(text);
  }
  if (options_.on_note && !plain_text_note.empty()) options_.on_note(plain_text_note);
  if (options_.on_note && rows_without_text > 0)
    options_.on_note(join("Skipped ", rows_without_text, rows_without_text == 1 ? " row" : " rows",
                          " with no text in '", options_.text_field, "'"));
  require(!first, files_.size() == 1 ? files_[0].string() + " is empty" : "the data files are all empty");
  on_piece(piece);
}

std::string Corpus::text(bool end_of_text) const {
  std::string result;
  read(end_of_text, [&](std::string_view piece) { result += piece; });
  return result;
}

Dataset Corpus::dataset(const std::optional<Tokenizer>& tokenizer, int vocab, int64_t* dropped) const {
  if (is_tokens_) {
    std::vector<TokenFile> shards;
    shards.reserve(files_.size());
    for (const Path& file : files_) {
      shards.emplace_back(file, vocab, options_.token_bits);
      const Path own = tokenizer_path_of(file);
      if (!tokenizer || !present(own) || read_small_file(own) == tokenizer->json()) continue;
      require(Tokenizer::load(own).agrees_with(*tokenizer), file.string(),
              " was made with another tokenizer, ", own.string(), "; tokenize all the data with one");
    }
    return Dataset::mapped(std::move(shards));
  }
  if (!tokenizer)
    fail("the model has no tokenizer to read ", files_[0].string(), " with; name one with --tokenizer");
  std::vector<int32_t> tokens;
  read(tokenizer->end_of_text().has_value(), [&](std::string_view piece) {
    const std::vector<int32_t> ids = tokenizer->encode(piece, dropped);
    tokens.insert(tokens.end(), ids.begin(), ids.end());
  });
  return Dataset(std::move(tokens));
}

}  // namespace ft
