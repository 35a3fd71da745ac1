// What a data file's name says about it, and which files of a folder are data.
#pragma once

#include <vector>

#include "flashtape/core/files/files.h"
#include "flashtape/train/data/text_file.h"

namespace ft::detail {

// The extension that says what a file holds is the one before that of its compression, as in .jsonl.gz.
bool has_extension(const Path& path, std::initializer_list<std::string_view> extensions);
inline bool is_token_file(const Path& path) { return has_extension(path, {".bin"}); }
inline bool is_json_lines(const Path& path) { return has_extension(path, {".jsonl", ".ndjson", ".json"}); }
inline bool is_csv(const Path& path) { return has_extension(path, {".csv", ".tsv"}); }
inline bool is_arrow_table(const Path& path) {
  return has_extension(path, {".parquet", ".pq", ".arrow", ".feather"});
}
inline bool is_named_as_rows(const Path& path) {
  return is_json_lines(path) || is_csv(path) || is_arrow_table(path);
}

// Each list is in the order of its paths. Hidden files and runs' folders are in neither.
struct FolderListing {
  std::vector<Path> data, skipped;
};

// Skips all compressed files and refuses no folder, as the first release did.
FolderListing list_uncompressed(const Path& folder, const TextOptions& options);
// Also takes compressed text and tables of known fields, and refuses a folder whose data is in the files that
// it has to skip.
FolderListing list_folder(const Path& folder, const TextOptions& options);

}  // namespace ft::detail
