#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "flashtape/core/error.h"

namespace ft::detail {

struct Decoded {
  enum Status { ok, invalid, cut_short };
  Status status;
  char32_t code;
  size_t bytes;  // that the character takes, or that cannot be one
};

// The first character of a text that is not empty. Overlong forms and surrogates are invalid.
inline Decoded decode_utf8(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {Decoded::ok, lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Decoded::invalid, 0, 1};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    if (i == text.size()) return {Decoded::cut_short, 0, i};
    const auto next = static_cast<unsigned char>(text[i]);
    const int low = i == 1 && lead == 0xE0 ? 0xA0 : i == 1 && lead == 0xF0 ? 0x90 : 0x80;
    const int high = i == 1 && lead == 0xED ? 0x9F : i == 1 && lead == 0xF4 ? 0x8F : 0xBF;
    if (next < low || next > high) return {Decoded::invalid, 0, i};
    code = code << 6 | (next & 0x3FU);
  }
  return {Decoded::ok, code, length};
}

inline Decoded character_at(std::string_view text, size_t at) {
  const Decoded next = decode_utf8(text.substr(at));
  require(next.status == Decoded::ok, "the text is not UTF-8: it has an invalid byte at offset ", at);
  return next;
}

// Calls f(code point, its bytes) for each character.
template <class F>
void for_each_character(std::string_view text, const F& f) {
  for (size_t at = 0; at < text.size();) {
    const Decoded next = character_at(text, at);
    f(next.code, text.substr(at, next.bytes));
    at += next.bytes;
  }
}

// How many of the text's first bytes are whole characters.
inline size_t valid_utf8_bytes(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    std::array<uint64_t, 2> sixteen{~uint64_t{0}};
    if (at + 16 <= text.size()) std::memcpy(sixteen.data(), &text[at], 16);
    const bool is_ascii = ((sixteen[0] | sixteen[1]) & 0x8080808080808080) == 0;
    const size_t end = std::min(at + 16, text.size());
    for (at = is_ascii ? end : at; at < end;) {
      const Decoded next = decode_utf8(text.substr(at));
      if (next.status != Decoded::ok) return at;
      at += next.bytes;
    }
  }
  return text.size();
}

inline void require_utf8(std::string_view text) {
  if (const size_t valid = valid_utf8_bytes(text); valid < text.size()) character_at(text, valid);
}

inline void append_utf8(std::string& text, char32_t code) {
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(more == 0 ? code : 0xFF80U >> more | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

}  // namespace ft::detail
