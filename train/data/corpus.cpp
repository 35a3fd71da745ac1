#include "flashtape/train/data/corpus.h"

#include <array>

#include "flashtape/models/files/text_reader.h"

namespace ft {
namespace {

using namespace detail;
namespace fs = std::filesystem;

std::string extension_of(const Path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

bool is_token_file(const Path& path) { return extension_of(path) == ".bin"; }

bool is_json_lines(const Path& path) {
  const std::string extension = extension_of(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

// A file that says it is text is never skipped: it is read, or its error is shown.
bool is_clutter(const Path& path, const TextOptions& options) {
  if (extension_of(path) == ".json") return true;
  if (extension_of(path) == ".txt" || is_json_lines(path) || is_token_file(path)) return false;
  std::array<char, 4096> bytes{};
  const std::string_view start(bytes.data(),
                               std::fread(bytes.data(), 1, bytes.size(), open_for_reading(path).get()));
  const bool wide =
      options.encoding.find("16") != std::string::npos || options.encoding.find("32") != std::string::npos;
  return !wide && TextReader::marked_encoding(start).empty() && start.find('\0') != std::string_view::npos;
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, TextOptions options) : options_(std::move(options)) {
  require(!paths.empty(), "there is no data: name some files with --data");
  for (const std::string& path : paths) {
    std::error_code ignored;
    const size_t before = files_.size();
    fs::is_directory(path, ignored) ? add_folder(path) : files_.push_back(path);
    require(files_.size() > before, "the folder ", path, " has no text, JSON Lines or token files",
            skipped_.empty() ? "" : "; binary and .json files are read only when they are named");
  }
  is_tokens_ = is_token_file(files_[0]);
  for (const Path& file : files_) {
    require(is_token_file(file) == is_tokens_, "the data mixes text and token files, as ", files_[0].native(),
            " and ", file.native(), "; name files of one kind");
  }
}

void Corpus::add_folder(const Path& folder) {
  std::vector<Path> found;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
      const Path& path = entry->path();
      if (path.filename().native().starts_with('.') || present(path / kRunLock)) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file() && !path.native().ends_with(".tokenizer.json")) {
        (is_clutter(path, options_) ? skipped_ : found).push_back(path);
      } else if (entry->is_symlink()) {  // to a folder, or to nothing
        skipped_.push_back(path);
      }
    }
  } catch (const fs::filesystem_error& error) {
    fail("cannot list ", (error.path1().empty() ? folder : error.path1()).string(), ": ",
         error.code().message());
  }
  std::ranges::sort(found);
  files_.insert(files_.end(), found.begin(), found.end());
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
  for (const Path& file : files_) {
    if (!is_json_lines(file)) {
      add(read_text(file, options_));
      continue;
    }
    read_json_lines(file, options_, [&](std::string_view document) {
      add(document);
      if (!end_of_text && !document.empty() && !document.ends_with('\n')) piece += '\n';
    });
  }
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
      shards.emplace_back(file, vocab);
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
