// Reads CSV and TSV, whose header names the fields.
#include "flashtape/train/data/data_source.h"
#include "flashtape/train/data/row_meaning.h"

#if FLASHTAPE_WITH_LIBCSV
#include <csv.h>
#endif

namespace ft::detail {

#if FLASHTAPE_WITH_LIBCSV

namespace {

using Cells = std::vector<std::string>;

// libcsv's parser, which is fed a line at a time.
class Records {
 public:
  // If the cells are padded, the spaces around them do not count.
  Records(char delimiter, bool is_padded) {
    csv_init(parser_.get(), kOptions);
    csv_set_delim(parser_.get(), delimiter);
    csv_set_blk_size(parser_.get(), 1 << 16);
    csv_set_space_func(
        parser_.get(),
        is_padded ? +[](unsigned char c) { return int{c == ' '}; } : +[](unsigned char) { return 0; });
  }

  // Returns the record that this line ends, if it ends one. A blank line is a record of no cells.
  std::optional<Cells> add(std::string_view line) {
    for (;;) {
      line.remove_prefix(csv_parse(parser_.get(), line.data(), line.size(), on_cell, on_record, this));
      if (line.empty()) break;
      require(parser_->quoted == 0,
              "a cell goes on after its closing quotation mark; within a quoted cell, write \"\" for \"");
      csv_set_opts(parser_.get(),
                   CSV_REPALL_NL);  // Within a cell that is not quoted, a quotation mark is text.
      require(csv_parse(parser_.get(), line.data(), 1, on_cell, on_record, this) == 1,
              csv_strerror(csv_error(parser_.get())));
      csv_set_opts(parser_.get(), kOptions);
      line.remove_prefix(1);
    }
    require(cells_.size() <= kMostOrderedFields, "it has over ", kMostOrderedFields, " cells");
    return std::exchange(has_ended_, false) ? std::optional(std::exchange(cells_, {})) : std::nullopt;
  }

 private:
  static constexpr unsigned char kOptions = CSV_STRICT | CSV_REPALL_NL;

  static void on_cell(void* text, size_t size, void* self) {
    Cells& cells = static_cast<Records*>(self)->cells_;
    if (cells.size() <= kMostOrderedFields)
      cells.emplace_back(std::string_view(static_cast<const char*>(text), size));
  }
  static void on_record(int /*last*/, void* self) { static_cast<Records*>(self)->has_ended_ = true; }

  std::shared_ptr<csv_parser> parser_{new csv_parser(), [](csv_parser* parser) {
                                        csv_free(parser);
                                        delete parser;
                                      }};
  Cells cells_;
  bool has_ended_ = false;
};

bool is_blank(const std::string& cell) { return cell.find_first_not_of(" \t") == std::string::npos; }

struct CsvHeader {
  Cells names{};
  char delimiter = ',';
  bool is_padded = false;
  int64_t line = 0;
  size_t end = 0;  // in the text
};

// Spreadsheets choose the delimiter by the language, and people put a title above the header. So the header
// is the first of the first lines that names a field with a meaning, by the delimiter that gives the most
// names. Without such a line, it is the first one.
CsvHeader find_header(const std::string& text, char usual_delimiter, const TextOptions& options) {
  constexpr int kMostLines = 10;
  CsvHeader first;
  int64_t names_before = 0;
  for (size_t at = 0, line = 1; at < text.size() && line <= kMostLines; ++line) {
    const size_t end = std::min(text.find('\n', at), text.size() - 1) + 1;
    const std::string own = text.substr(at, end - at) + (text[end - 1] == '\n' ? "" : "\n");
    CsvHeader best;
    std::pair<int64_t, size_t> most;  // names with a meaning, and all names
    for (const char delimiter : {usual_delimiter, ',', ';', '\t', '|'}) try {
        const Cells names = Records(delimiter, /*is_padded=*/true).add(own).value_or(Cells());
        const std::pair count(
            std::ranges::count_if(names, [&](const std::string& name) { return has_meaning(name, options); }),
            names.size());
        if (count <= most || std::ranges::all_of(names, is_blank)) continue;
        most = count;
        best = {names, delimiter, own.find(std::string{delimiter, ' '}) != std::string::npos,
                static_cast<int64_t>(line), end};
      } catch (const Error&) {  // With another delimiter, its quotation marks may be in place.
      }
    const int64_t names = std::ssize(best.names) - std::ranges::count_if(best.names, is_blank);
    if (most.first > 0 && (names != names_before || most.first == names))
      return best;  // A data row is as wide as the last.
    names_before = names;
    if (first.names.empty()) first = best;
    at = end;
  }
  require(!first.names.empty() || text.find_first_not_of(" \t\n,;") == std::string::npos,
          "its first lines have no header");
  return first;
}

class CsvRows {
 public:
  CsvRows(std::shared_ptr<OpenText> text, const CsvHeader& header)
      : text_(std::move(text)),
        names_(header.names),
        records_(header.delimiter, header.is_padded),
        line_(header.line),
        used_(header.end) {
    for (const std::string& name : names_)
      require(name.empty() || std::ranges::count(names_, name) == 1, "its header has the name ",
              excerpt(name), " twice");
  }

  RowBlock operator()(size_t bytes) {
    RowBlock block;
    const auto rows = std::make_shared<std::vector<Cells>>();
    while ((block.bytes < bytes || rows->empty()) && rows->size() < kMostRowsInABlock) {
      const int64_t first_line = line_ + 1;
      std::optional<Cells> cells;
      try {
        if (!(cells = read_record())) break;
      } catch (...) {
        rethrow_with(join("in the row at line ", first_line));
      }
      if (std::ranges::all_of(*cells, is_blank) || *cells == names_)
        continue;  // Joined files repeat the header.
      for (const std::string& cell : *cells) block.bytes += sizeof(std::string) + cell.size();
      block.numbers.push_back(first_line);
      rows->push_back(std::move(*cells));
    }
    block.make = [rows, names = names_](size_t index) {
      Cells& cells = (*rows)[index];
      while (cells.size() > names.size() && is_blank(cells.back())) cells.pop_back();
      require(cells.size() == names.size(), "it has ", cells.size(), cells.size() == 1 ? " cell" : " cells",
              ", and the header has ", names.size(),
              ". A cell that holds the delimiter or a line end must be in quotation marks");
      Row::object_t fields;
      fields.reserve(names.size());
      for (size_t i = 0; i < names.size(); ++i) {
        if (!names[i].empty()) fields.emplace_back(names[i], std::move(cells[i]));
      }
      return Row(std::move(fields));
    };
    return block;
  }

 private:
  std::optional<Cells> read_record() {
    std::string& text = text_->unread;
    for (size_t bytes = 0;;) {
      if (used_ == text.size()) {
        text.clear();
        used_ = 0;
        if (text_->read_more()) continue;
        std::optional<Cells> last = bytes == 0 ? std::nullopt : records_.add("\n");
        require(last || bytes == 0, "a quotation mark is never closed");
        return last;
      }
      const size_t end = std::min(text.find('\n', used_), text.size() - 1) + 1,
                   start = std::exchange(used_, end);
      line_ += text[end - 1] == '\n' ? 1 : 0;
      require((bytes += end - start) <= kMostRowBytes, "it is over 256 MiB");
      if (std::optional<Cells> cells = records_.add(std::string_view(text).substr(start, end - start)))
        return cells;
    }
  }

  std::shared_ptr<OpenText> text_;
  Cells names_;
  Records records_;
  int64_t line_;  // that was last read to its end
  size_t used_;
};

}  // namespace

RowReader open_csv(std::shared_ptr<OpenText> text, char usual_delimiter, const TextOptions& options) {
  const CsvHeader header = find_header(text->unread, usual_delimiter, options);
  return {header.delimiter == '\t' ? "TSV" : "CSV", "line", true, CsvRows(std::move(text), header)};
}

#else

RowReader open_csv(std::shared_ptr<OpenText> /*text*/, char /*usual_delimiter*/,
                   const TextOptions& /*options*/) {
  fail("this build of Flashtape has no libcsv. Install libcsv-dev, and run CMake again");
}

#endif

}  // namespace ft::detail
