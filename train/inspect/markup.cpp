#include "flashtape/train/inspect/markup.h"

#include "flashtape/core/files/utf8.h"

namespace ft::detail {

std::string escaped(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [status, code, bytes] = decode_utf8(text);
    const bool is_text = status == Decoded::ok && (code >= ' ' || code == '\n' || code == '\t');
    result += !is_text      ? "\uFFFD"
              : code == '&' ? "&amp;"
              : code == '<' ? "&lt;"
              : code == '>' ? "&gt;"
                            : text.substr(0, bytes);
    text.remove_prefix(bytes);
  }
  return result;
}

std::string filled(std::string_view page, const std::map<std::string_view, std::string>& parts) {
  std::string result;
  for (size_t open = 0; (open = page.find("{{")) != std::string_view::npos;) {
    const size_t close = page.find("}}", open);
    result.append(page.substr(0, open)).append(parts.at(page.substr(open + 2, close - open - 2)));
    page.remove_prefix(close + 2);
  }
  return result.append(page);
}

}  // namespace ft::detail
