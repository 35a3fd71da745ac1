// Values as text, letter for letter as Python writes them.
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "flashtape/models/chat/jinja/value.h"

namespace ft::detail::jinja {
namespace {

// The fewest digits that give the number back.
std::string spelled(double number) {
  std::array<char, 40> digits{};
  const bool is_plain = number == 0 || (1e-4 <= std::abs(number) && std::abs(number) < 1e16);
  std::to_chars(digits.begin(), digits.end() - 1, number,
                is_plain ? std::chars_format::fixed : std::chars_format::scientific);
  const std::string text = digits.data();
  return is_plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string escape(char prefix, char32_t code, int digits) {
  std::string text{'\\', prefix};
  while (digits-- > 0) text += "0123456789abcdef"[code >> 4 * digits & 15];
  return text;
}

// Writes a string between quotes. `escaped` gives what stands for a letter, or "" if that stands for itself.
template <class Escaped>
void print_quoted(const Text& text, char quote, Text& out, const Escaped& escaped) {
  spend(text.size() / 4);
  out.push_back({static_cast<char32_t>(quote)});
  for (const Letter& letter : text) {
    const char32_t code = letter.code;
    const std::string instead = code == '\\' || code == static_cast<char32_t>(quote)
                                    ? std::string{'\\', static_cast<char>(code)}
                                : ' ' <= code && code < 0x7F ? ""
                                : code == '\n'               ? "\\n"
                                : code == '\r'               ? "\\r"
                                : code == '\t'               ? "\\t"
                                                             : escaped(code);
    instead.empty() ? out.push_back(letter) : append(out, instead, letter.source);
  }
  out.push_back({static_cast<char32_t>(quote)});
}

// As repr() does.
void print_item(const Value& value, Text& out) {
  if (!value.is(Kind::text)) return value.is_defined() ? print(value, out) : append(out, "Undefined");
  const auto has = [&](char32_t code) { return std::ranges::count(value.text(), Letter{code}) > 0; };
  print_quoted(value.text(), has('\'') && !has('"') ? '"' : '\'', out, [](char32_t code) -> std::string {
    const char group = *utf8proc_category_string(static_cast<int32_t>(code));
    if (group != 'C' && group != 'Z') return "";
    return code < 0x100 ? escape('x', code, 2) : code < 0x10000 ? escape('u', code, 4) : escape('U', code, 8);
  });
}

void print_json_string(const Text& text, bool ensure_ascii, Text& out) {
  print_quoted(text, '"', out, [&](char32_t code) -> std::string {
    if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
    if (code >= ' ' && !ensure_ascii) return "";
    if (code < 0x10000) return escape('u', code, 4);
    return escape('u', 0xD800 + ((code - 0x10000) >> 10), 4) + escape('u', 0xDC00 + (code & 0x3FF), 4);
  });
}

}  // namespace

void print(const Value& value, Text& out) {
  spend(1);
  switch (value.kind()) {
    case Kind::undefined: return;
    case Kind::none: return append(out, "None");
    case Kind::boolean: return append(out, is_true(value) ? "True" : "False");
    case Kind::integer: return append(out, std::to_string(value.integer()));
    case Kind::real: return append(out, spelled(value.real()));
    case Kind::text: return append(out, value.text());
    case Kind::list:
    case Kind::tuple:
      append(out, value.is(Kind::list) ? "[" : "(");
      for (const char* comma = ""; const Value& item : value.list()) {
        append(out, std::exchange(comma, ", "));
        print_item(item, out);
      }
      return append(out, value.is(Kind::list) ? "]" : value.list().size() == 1 ? ",)" : ")");
    case Kind::dict:
      append(out, "{");
      for (const char* comma = ""; const Field& field : value.dict()) {
        append(out, std::exchange(comma, ", "));
        print_item(field.key, out);
        append(out, ": ");
        print_item(field.value, out);
      }
      return append(out, "}");
    default: value.refuse("something to print");
  }
}

Text printed(const Value& value) {
  Text text;
  print(value, text);
  return text;
}

void print_json(const Value& value, const JsonStyle& style, Text& out, int depth) {
  spend(1);
  if (value.is(Kind::text)) return print_json_string(value.text(), style.ensure_ascii, out);
  if (value.is(Kind::none)) return append(out, "null");
  if (value.is(Kind::boolean)) return append(out, is_true(value) ? "true" : "false");
  if (value.is_number() && std::isfinite(value.real())) return print(value, out);
  if (!value.is_sequence() && !value.is(Kind::dict)) value.refuse("something that JSON can hold");

  const auto start_line = [&](int level) {
    if (style.indent) append(out, "\n");
    for (int i = 0; style.indent && i < level; ++i) append(out, *style.indent);
  };
  List items = iterated(value).list();
  if (style.sort_keys && !value.is_sequence()) std::ranges::stable_sort(items, less);
  append(out, value.is_sequence() ? "[" : "{");
  for (const Value& item : items) {
    if (&item != items.data()) append(out, style.comma);
    start_line(depth + 1);
    if (!value.is_sequence()) {
      Text key;
      item.is(Kind::text) ? print(item, key) : print_json(item, style, key);
      print_json_string(key, style.ensure_ascii, out);
      append(out, style.colon);
    }
    print_json(value.is_sequence() ? item : item_of(value, item), style, out, depth + 1);
  }
  if (!items.empty()) start_line(depth);
  append(out, value.is_sequence() ? "]" : "}");
}

}  // namespace ft::detail::jinja
