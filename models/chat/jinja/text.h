// A template's strings. Each letter remembers where it came from, through any slicing, joining or trimming.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "flashtape/models/chat/jinja/limits.h"

namespace ft::detail::jinja {

struct Letter {
  char32_t code;
  uint32_t source : 30 = 0;  // 0 for the template's own text, or a number that the caller gave its input
  // Whether the letter was written within a `generation` block, and whether it is the block's first.
  uint32_t is_generated : 1 = 0, opens_generation : 1 = 0;

  bool operator==(const Letter& other) const { return code == other.code; }
};

using Text = Vector<Letter>;
using TextView = std::span<const Letter>;

// Both throw unless the bytes are UTF-8.
void append(Text& text, std::string_view utf8, uint32_t source = 0);
Text text_of(std::string_view utf8, uint32_t source = 0);
inline void append(Text& text, TextView more) { text.insert(text.end(), more.begin(), more.end()); }
std::string utf8_of(TextView text);

bool starts_with(TextView text, TextView start);
// The first place of `part` from `from` on, or kNowhere.
constexpr size_t kNowhere = SIZE_MAX;
size_t find(TextView text, TextView part, size_t from = 0);

bool is_space(char32_t code);  // as Python defines it
enum class Ends : uint8_t { left = 1, right = 2, both = 3 };
// Without these letters at its ends, or without white space if there are none.
TextView stripped(TextView text, Ends ends, const Text* letters = nullptr);

}  // namespace ft::detail::jinja
