#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/text_reader.h"
#include "flashtape/train/data/text_file.h"

namespace ft::detail {

constexpr const char* kChatFields =
    "'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and 'output'";

// Whether a text starts with a JSON object, or with an array of them.
bool starts_like_json(std::string_view text);

// An open file at whose start a caller can look before it decides how to read it. A pipe cannot be opened
// twice.
class TextSource {
 public:
  using OnText = std::function<void(std::string_view, const RowPlace&)>;
  using OnRow = std::function<bool(const Json&, const RowPlace&)>;  // returns whether to read on

  TextSource(const Path& path, const TextOptions& options);

  std::string_view start();

  // Call one of these, once.
  std::string read_text();
  // Reads JSON Lines, or one JSON array.
  void read_json(const OnRow& on_row);
  // The same for each row's text field. It returns the number of rows that have no text.
  int64_t read_rows(const OnText& on_text);

 private:
  void read_array(const OnRow& on_row);
  void read_lines(const OnRow& on_row);
  void take_row(const Json& row, const RowPlace& where, const OnText& on_text);

  Path path_;
  std::string field_;
  TextReader reader_;
  std::string text_;  // read, and not yet used
  int64_t rows_without_text_ = 0;
  bool field_seen_ = false;
  std::string missing_field_message_;  // for the first row that lacks the field
};

}  // namespace ft::detail
