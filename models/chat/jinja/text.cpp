#include "flashtape/models/chat/jinja/text.h"

#include <algorithm>

#include "flashtape/core/files/utf8.h"

namespace ft::detail::jinja {

void append(Text& text, std::string_view utf8, uint32_t source) {
  if (text.empty()) text.reserve(utf8.size());
  for_each_character(utf8, [&](char32_t code, std::string_view) { text.push_back({code, source}); });
}

Text text_of(std::string_view utf8, uint32_t source) {
  Text text;
  append(text, utf8, source);
  return text;
}

std::string utf8_of(TextView text) {
  spend(text.size() / 8);
  std::string utf8;
  utf8.reserve(text.size());
  for (const Letter& letter : text) append_utf8(utf8, letter.code);
  return utf8;
}

bool starts_with(TextView text, TextView start) {
  const auto same = static_cast<size_t>(std::ranges::mismatch(start, text).in1 - start.begin());
  spend(1 + same / 16);
  return same == start.size();
}

size_t find(TextView text, TextView part, size_t from) {
  size_t at = from;
  while (at + part.size() <= text.size() && !part.empty() &&
         !(text[at] == part[0] && starts_with(text.subspan(at), part)))
    ++at;
  spend((at - from) / 16);
  return at + part.size() <= text.size() ? at : kNowhere;
}

bool is_space(char32_t code) {
  if (code < 0x80) return ('\t' <= code && code <= '\r') || (0x1C <= code && code <= ' ');
  return (0x2000 <= code && code <= 0x200A) ||
         std::u32string_view(U"\x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000").find(code) != kNowhere;
}

TextView stripped(TextView text, Ends ends, const Text* letters) {
  const auto goes = [&](const Letter& letter) {
    spend(1);
    return letters != nullptr ? find(*letters, {&letter, 1}) != kNowhere : is_space(letter.code);
  };
  while (ends != Ends::right && !text.empty() && goes(text.front())) text = text.subspan(1);
  while (ends != Ends::left && !text.empty() && goes(text.back())) text = text.first(text.size() - 1);
  return text;
}

}  // namespace ft::detail::jinja
