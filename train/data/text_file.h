#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace ft {

struct TextOptions {
  // Of files that have no byte-order mark: any name that iconv knows, as "gbk" or "latin1". By default,
  // UTF-8.
  std::string encoding{};
  std::string text_field = "text";  // of JSON Lines

  // The rest is for a Corpus. With this, any file or pipe that starts with a JSON object is read as JSON
  // Lines.
  bool json_by_content = false;
  // The width of the ids in token files that have no header: see TokenFile.
  int token_bits = 0;
  // Gets what a person should know, such as how many rows had no text.
  std::function<void(const std::string&)> on_note{};
};

// Where a row of JSON is: on a line of its file, or as an item of the one array that the file holds.
struct RowPlace {
  std::filesystem::path file;
  int64_t number = 0;  // from 1; 0 stands for a whole file of plain text
  bool is_in_array = false;

  std::string to_string() const;  // as "chats.jsonl, line 7"
};

// A file's text as UTF-8 with "\n" line ends and no byte-order mark. It may be compressed. Bytes that are not
// text in its encoding get an error with the file and the offset. The limit is 1 GiB.
std::string read_text(const std::filesystem::path& path, const TextOptions& options = {});

// Calls `on_text` with the text field of each line of a JSON Lines file, which may be of any size. Empty
// lines are skipped, and so are rows whose field is null or missing. The limit for a line is 256 MiB.
void read_json_lines(const std::filesystem::path& path, const TextOptions& options,
                     const std::function<void(std::string_view)>& on_text);

}  // namespace ft
