#include "flashtape/train/data/data_files.h"

#include <algorithm>
#include <set>

#include "flashtape/core/files/foreign.h"
#include "flashtape/core/files/json.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/formats/model_file.h"
#include "flashtape/train/data/data_source.h"
#include "flashtape/train/data/row_meaning.h"

namespace ft::detail {
namespace {

namespace fs = std::filesystem;

std::string lowercase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

bool is_compressed(const Path& path) {
  static const std::set<std::string> kExtensions{".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4"};
  return kExtensions.contains(lowercase(path.extension()));
}

bool is_json(const Path& path) { return has_extension(path, {".json"}); }
bool is_named_as_text(const Path& path) { return has_extension(path, {".txt", ".jsonl", ".ndjson"}); }

bool describes_its_folder(const Path& path) {
  const std::string name = lowercase(path.stem());
  return name == "readme" || name == "license" || name == "licence" || name == "citation";
}

// A file that says it is text is never skipped: it is read, or its error is shown. A .json file in a folder
// most often describes the data. Tables are looked at later.
bool is_clutter(const Path& path, const TextOptions& options) {
  if (is_compressed(path) || is_json(path) || is_arrow_table(path)) return true;
  if (is_csv(path) && options.rules == DataRules::current) return true;
  if (is_named_as_text(path) || is_token_file(path)) return false;
  const std::string start = bytes_at(open_for_reading(path).get(), 0, 4096);
  if (const ForeignFormat* format = foreign_format(start); format != nullptr && format->decodes_as_text)
    return true;
  const bool wide =
      options.encoding.find("16") != std::string::npos || options.encoding.find("32") != std::string::npos;
  return !wide && TextReader::marked_encoding(start).empty() && start.find('\0') != std::string::npos;
}

// Whether there is more than the README and the loading script that come with a published dataset.
bool has_data(const FolderListing& listing) {
  std::vector<Path> rest = listing.data;
  std::erase_if(rest, describes_its_folder);
  return rest.size() > 1 || (rest.size() == 1 && !has_extension(rest[0], {".py"}));
}

// A compressed file beside its unpacked copy, or beside the tokens that were made from it, would count twice.
void add_compressed_text(FolderListing& listing) {
  if (std::ranges::any_of(listing.data, is_token_file)) return;
  const bool takes_json =
      !has_data(listing) &&
      std::ranges::none_of(listing.skipped, is_named_as_text);  // as C4's shards are named
  std::erase_if(listing.skipped, [&](const Path& file) {
    const bool is_text = is_named_as_text(file) || (takes_json && is_json(file));
    if (!is_text || !is_compressed(file) || !present(file) || present(Path(file).replace_extension()))
      return false;
    listing.data.push_back(file);
    return true;
  });
  std::ranges::sort(listing.data);
}

uintmax_t size_of_files(const std::vector<Path>& files) {
  uintmax_t bytes = 0;
  std::error_code ignored;
  for (const Path& file : files)
    bytes += fs::is_regular_file(file, ignored) ? fs::file_size(file, ignored) : 0;
  return bytes;
}

bool has_rows_with_meaning(const Path& table, const TextOptions& options) try {
  const std::optional<Row> row = DataSource(table, options, DataSource::Otherwise::text).first_row();
  if (!row) return false;
  const RowMeaning meaning(*row, options, /*has_only_text=*/false);
  return meaning.has(RowMeaning::text) || meaning.is_chat();
} catch (const Error&) {
  return false;
}

// If most of a folder is tables, they are its data: they are read, or their errors are shown. Among other
// data, a table of unknown fields is skipped. So is what `datasets` has cached beside a table.
void add_tables(const Path& folder, FolderListing& listing, const TextOptions& options) {
  if (std::ranges::any_of(listing.data, is_token_file)) return;
  std::vector<Path> tables, others = listing.data;
  std::ranges::copy_if(listing.skipped, std::back_inserter(tables), [](const Path& file) {
    const bool is_copy = file.filename().native().starts_with("cache-") ||
                         (is_compressed(file) && present(Path(file).replace_extension()));
    return (is_csv(file) || is_arrow_table(file)) && !is_copy && present(file);
  });
  // A published data set keeps the tables to evaluate on beside those to train on.
  const auto is_of = [&](const Path& table, std::initializer_list<const char*> splits) {
    std::string words = "/" + table.lexically_relative(folder).native();
    std::ranges::replace_if(
        words, [](char c) { return c == '-' || c == '_' || c == '.'; }, '/');
    return std::ranges::any_of(
        splits, [&](const char* split) { return words.find(join('/', split, '/')) != std::string::npos; });
  };
  if (std::ranges::any_of(tables, [&](const Path& table) { return is_of(table, {"train"}); }))
    std::erase_if(tables, [&](const Path& table) {
      return is_of(table, {"test", "validation", "valid", "val", "dev"}) && !is_of(table, {"train"});
    });
  std::erase_if(others, describes_its_folder);
  if (size_of_files(tables) <= size_of_files(others) || std::ranges::any_of(others, is_named_as_text))
    std::erase_if(tables, [&](const Path& table) { return !has_rows_with_meaning(table, options); });
  listing.data.insert(listing.data.end(), tables.begin(), tables.end());
  std::erase_if(listing.skipped, [&](const Path& file) { return std::ranges::binary_search(tables, file); });
}

void require_readable_data(const Path& folder, const FolderListing& listing) {
  if (has_data(listing)) return;
  const std::string problem = "the data in the folder " + folder.string() + " cannot be read";
  std::error_code ignored;
  for (const Path& file : listing.skipped) {
    if (!fs::is_regular_file(file, ignored)) continue;
    require(!is_json(file) && (!is_compressed(file) || has_extension(file, {".tar"})), problem,
            ": a file such as ", file.native(), " is read only when --data names it");
    std::string start;
    InputStream(file).read(start, 512);
    explaining(problem, [&] { refuse_foreign(file, start); });
  }
  require(!listing.data.empty(), "the folder ", folder.string(), " has no text, rows or token files");
}

}  // namespace

bool has_extension(const Path& path, std::initializer_list<std::string_view> extensions) {
  const std::string extension = lowercase((is_compressed(path) ? path.stem() : path).extension());
  return std::ranges::find(extensions, extension) != extensions.end();
}

FolderListing list_uncompressed(const Path& folder, const TextOptions& options) try {
  FolderListing listing;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    const Path& path = entry->path();
    if (path.filename().native().starts_with('.') || present(path / kRunLock)) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file() && !path.native().ends_with(".tokenizer.json")) {
      (is_clutter(path, options) ? listing.skipped : listing.data).push_back(path);
    } else if (entry->is_symlink()) {  // to a folder, or to nothing
      listing.skipped.push_back(path);
    }
  }
  std::ranges::sort(listing.data);
  std::ranges::sort(listing.skipped);
  return listing;
} catch (const fs::filesystem_error& error) {
  fail("cannot list ", (error.path1().empty() ? folder : error.path1()).string(), ": ",
       error.code().message());
}

FolderListing list_folder(const Path& folder, const TextOptions& options) {
  FolderListing listing = list_uncompressed(folder, options);
  if (options.rules == DataRules::current) add_tables(folder, listing, options);
  add_compressed_text(listing);
  require_readable_data(folder, listing);
  return listing;
}

}  // namespace ft::detail
