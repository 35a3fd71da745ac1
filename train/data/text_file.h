// How data files are read, and read_text(), which reads one text file that may be compressed or in any
// encoding.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace ft {

// A run goes on reading its data by the rules that it started with. Each value also lacks what the later ones
// lack.
enum class DataRules : uint8_t {
  // Skips a folder's compressed files, leaves held-out files in the training data, and knows JSON Lines by
  // its
  // name alone.
  first_release = 1,
  tail_held_out = 2,  // Holds out the end of the joined files, and takes paths that give no data.
  no_tables =
      3,  // Reads CSV as plain text, knows fewer fields of a chat, and scores it as format version 2 did.
  current = 4,
};

struct TextOptions {
  // The encoding of files that have no byte-order mark: any name that iconv knows, such as "gbk" or "latin1".
  // Empty means UTF-8.
  std::string encoding{};
  // For a meaning, such as "text" or "prompt", the field of each row that has it. An empty name means none.
  std::map<std::string, std::string> columns{};
  // Bits per id in token files that have no header: see TokenFile.
  int token_bits = 0;
  DataRules rules = DataRules::current;
  // These receive messages for the user, such as how many rows had no text, and lines that replace one
  // another.
  std::function<void(const std::string&)> on_note{}, on_progress{};
};

// The location of a row in its file.
struct RowPlace {
  std::filesystem::path file;
  int64_t number = 0;         // from 1; 0 means a whole file of plain text
  const char* unit = "line";  // or "item" of a JSON array, or "row" of a Parquet or Arrow file

  std::string to_string() const;  // such as "chats.jsonl, line 7"
};

// Returns a file's text as UTF-8, with "\n" line ends and no byte-order mark. The file may be compressed.
// Throws, with the file and the offset, on bytes that are invalid in its encoding. The size limit is 1 GiB.
std::string read_text(const std::filesystem::path& path, const TextOptions& options = {});

}  // namespace ft
