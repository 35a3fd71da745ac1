// Cuts JSON Lines, or one JSON array, into rows. A whole array would take many times its size as a tree.
#include <cstring>

#include "flashtape/train/data/data_source.h"

namespace ft::detail {
namespace {

constexpr const char* kBlank = " \t\n";

class JsonRows {
 public:
  JsonRows(std::shared_ptr<OpenText> text, bool is_array) : text_(std::move(text)), is_array_(is_array) {
    if (is_array) text_->unread.erase(0, text_->unread.find('[') + 1);
  }

  // The rows are views of the text, so they are valid until the next call.
  RowBlock operator()(size_t bytes) {
    text_->unread.erase(0, std::exchange(used_, 0));
    RowBlock block;
    std::vector<std::pair<size_t, size_t>> ranges;
    while (!has_ended_ && (used_ < bytes || ranges.empty()) && ranges.size() < kMostRowsInABlock) {
      ++number_;
      const size_t end = is_array_ ? end_of_item() : end_of_line();
      const bool is_blank =
          std::string_view(text_->unread).substr(used_, end - used_).find_first_not_of(kBlank) ==
          std::string::npos;
      if (!is_blank || (is_array_ && !(has_ended_ && number_ == 1))) {
        block.numbers.push_back(number_);
        ranges.emplace_back(used_, end - used_);
      }
      used_ = end + 1;
      if (ranges.empty() && !has_ended_ && used_ > bytes + (1 << 20))
        text_->unread.erase(0, std::exchange(used_, 0));
    }
    if (is_array_ && ranges.empty()) require_no_more();
    block.bytes = used_;
    block.make = [text = text_, ranges = std::move(ranges)](size_t index) {
      return parse_row(std::string_view(text->unread).substr(ranges[index].first, ranges[index].second));
    };
    return block;
  }

 private:
  bool read_more() const {
    require(text_->unread.size() - used_ <= kMostRowBytes, is_array_ ? "item " : "line ", number_,
            " is over 256 MiB");
    return text_->read_more();
  }

  size_t end_of_line() {
    for (size_t searched = used_;;) {
      if (const size_t end = text_->unread.find('\n', searched); end != std::string::npos) return end;
      searched = text_->unread.size();
      if (has_ended_ = !read_more(); has_ended_) return searched;
    }
  }

  // An item ends at a comma or a bracket that lies in no string and in no other brackets.
  size_t end_of_item() {
    int64_t depth = 0;
    bool in_string = false;
    for (size_t at = used_;; ++at) {
      while (at >= text_->unread.size())
        require(read_more(), "at item ", number_, ", the file ends before the array does");
      if (in_string) at += std::strcspn(&text_->unread[at], "\"\\");
      if (at == text_->unread.size()) {
        --at;
        continue;
      }
      const char c = text_->unread[at];
      at += in_string && c == '\\' ? 1 : 0;
      in_string = in_string != (c == '"');
      has_ended_ = depth == 0 && c == ']';
      if (has_ended_ || (depth == 0 && c == ',')) return at;
      depth += c == '[' || c == '{' ? 1 : depth > 0 && (c == ']' || c == '}') ? -1 : 0;
    }
  }

  void require_no_more() {
    do {
      require(text_->unread.find_first_not_of(kBlank, std::exchange(used_, 0)) == std::string::npos,
              "more text follows its closing bracket");
      text_->unread.clear();
    } while (text_->read_more());
  }

  std::shared_ptr<OpenText> text_;
  bool is_array_, has_ended_ = false;
  size_t used_ = 0;  // of the unread text, by the rows of the current block
  int64_t number_ = 0;
};

}  // namespace

bool starts_like_json(std::string_view text) {
  std::string signs;
  for (size_t at = 0; signs.size() < 3 && (at = text.find_first_not_of(kBlank, at)) != std::string::npos;
       ++at)
    signs += text[at];
  return signs.starts_with("{\"") || signs == "[{\"";
}

RowReader open_json(std::shared_ptr<OpenText> text) {
  const size_t first = text->unread.find_first_not_of(kBlank);
  const bool is_array = first != std::string::npos && text->unread[first] == '[';
  return {is_array ? "a JSON array" : "JSON Lines", is_array ? "item" : "line", false,
          JsonRows(std::move(text), is_array)};
}

}  // namespace ft::detail
