// A data file that is open, as plain text or as rows.
#pragma once

#include "flashtape/core/input/text_reader.h"
#include "flashtape/core/kernel.h"
#include "flashtape/train/data/row_reader.h"
#include "flashtape/train/data/text_file.h"

namespace ft::detail {

// A text file, and what has been read of it and not yet used.
struct OpenText {
  OpenText(const InputFile& file, const TextOptions& options);

  bool read_more() { return reader.read(unread); }
  std::string read_all() { return reader.read_all(size_t{1} << 30, std::move(unread)); }

  TextReader reader;
  std::string unread;
};

// json_rows.cpp. JSON Lines, or one JSON array.
bool starts_like_json(std::string_view text);  // with an object, or an array of them
RowReader open_json(std::shared_ptr<OpenText> text);
// python_json.cpp. Both parse JSON, also as Python writes it. A cell may also hold a list as Python prints
// it.
Row parse_row(std::string_view json);
Row parse_cell(std::string_view text);
// csv_rows.cpp
RowReader open_csv(std::shared_ptr<OpenText> text, char usual_delimiter, const TextOptions& options);

class DataSource {
 public:
  // What a file holds if its name does not say.
  enum class Otherwise : uint8_t { text, json_if_it_starts_so, json };
  DataSource(const InputFile& file, const TextOptions& options, Otherwise otherwise);

  bool has_rows() const { return rows_.has_value(); }
  bool has_only_text() const { return rows_ && rows_->has_only_text; }

  // Call one of these three, once.
  std::string read_text() { return text_->read_all(); }
  std::optional<Row> first_row();
  // Calls make(row, thread) for the rows on all threads, and take(its result, the row's place) for each in
  // order. An error of the first names the place.
  template <class Make, class Take>
  void read_rows(const Make& make, const Take& take) {
    for (RowBlock block; !(block = read_block(kBlockBytes)).numbers.empty();) {
      std::vector<std::invoke_result_t<Make, Row, int>> results(block.numbers.size());
      make_rows(block,
                [&](size_t index, Row row, int thread) { results[index] = make(std::move(row), thread); });
      for (size_t i = 0; i < results.size(); ++i) {
        place_.number = block.numbers[i];
        take(std::move(results[i]), place_);
      }
    }
  }

 private:
  static constexpr size_t kBlockBytes = 8 << 20;

  std::string cannot_read() const;
  RowBlock read_block(size_t bytes);
  Row make_row(const RowBlock& block, size_t index) const;
  void make_rows(const RowBlock& block, const std::function<void(size_t, Row, int)>& use) const;

  RowPlace place_;
  std::shared_ptr<OpenText> text_;
  std::optional<RowReader> rows_;
};

}  // namespace ft::detail
