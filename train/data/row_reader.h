// Every data file but plain text is a stream of rows with named fields. Each container has one reader.
#pragma once

#include <functional>

#include "flashtape/core/files/json.h"

namespace ft::detail {

using Row = OrderedJson;

// Reading a block only finds its rows. Making each one is most of the work, and any thread can do that.
struct RowBlock {
  std::vector<int64_t> numbers{};  // of their places
  std::function<Row(size_t index)> make{};
  size_t bytes = 0;
};

struct RowReader {
  std::string format;  // for messages, such as "JSON Lines"
  const char* unit;    // as in RowPlace
  bool has_only_text;  // whether a list or a flag has to be written as a string, as in CSV
  // Returns the next rows, of about so many bytes. At the end, it returns none.
  std::function<RowBlock(size_t bytes)> read;
};

constexpr size_t kMostRowBytes = size_t{256} << 20, kMostRowsInABlock = 1 << 15;

}  // namespace ft::detail

// Opens a Parquet or an Arrow file. It is in a module of its own, so that only programs that read such a file
// load Arrow's large libraries.
extern "C" void flashtape_open_table(const char* path, bool is_parquet,
                                     ft::detail::Row (*parse_json)(std::string_view),
                                     ft::detail::RowReader* reader);
