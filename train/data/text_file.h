// Reads text and JSON Lines files, which may be compressed or in other encodings, as UTF-8.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace ft {

struct TextOptions {
  // The encoding of files that have no byte-order mark: any name that iconv knows, such as "gbk" or "latin1".
  // Empty means UTF-8.
  std::string encoding{};
  std::string text_field = "text";  // the JSON Lines field that holds the text

  // The remaining options are for a Corpus. If this one is set, any file or pipe that starts with a JSON
  // object is read as JSON Lines, whatever its name.
  bool json_by_content = false;
  // Bits per id in token files that have no header: see TokenFile.
  int token_bits = 0;
  // Receives messages for the user, such as how many rows had no text.
  std::function<void(const std::string&)> on_note{};
  // If this is false, it is an error if a path that was named gives no data.
  bool allows_empty_paths = false;
};

// The location of a JSON row: a line of its file, or an item of the one array that the file holds.
struct RowPlace {
  std::filesystem::path file;
  int64_t number = 0;  // the line or item, from 1; 0 means a whole file of plain text
  bool is_in_array = false;

  std::string to_string() const;  // such as "chats.jsonl, line 7"
};

// Returns a file's text as UTF-8, with "\n" line ends and no byte-order mark. The file may be compressed.
// Throws, with the file and the offset, on bytes that are invalid in its encoding. The size limit is 1 GiB.
std::string read_text(const std::filesystem::path& path, const TextOptions& options = {});

}  // namespace ft
