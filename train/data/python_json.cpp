// What Python writes where JSON is expected.
#include <charconv>

#include "flashtape/core/files/utf8.h"
#include "flashtape/train/data/data_source.h"

namespace ft::detail {
namespace {

// Whether the text starts with the escape of a UTF-16 surrogate whose second digit is one of `digits`.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  return text.size() >= 6 && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

// Python's json module writes some things that JSON does not allow. This turns NaN and Infinity into null,
// and half of a surrogate pair, as a cut through an emoji leaves, into U+FFFD.
std::string repair_python_json(std::string_view json) {
  std::string result;
  const auto replace = [&](size_t size, std::string_view with) {
    result += with;
    json.remove_prefix(std::min(size, json.size()));
  };
  const auto keep = [&](size_t size) { replace(size, json.substr(0, size)); };
  for (bool in_string = false; !json.empty();) {
    if (!in_string && json.starts_with("NaN")) {
      replace(3, "null");
    } else if (!in_string && (json.starts_with("Infinity") || json.starts_with("-Infinity"))) {
      replace(json.find('y') + 1, "null");
    } else if (starts_with_surrogate(json, "89abAB") && starts_with_surrogate(json.substr(6), "cdefCDEF")) {
      keep(12);
    } else if (starts_with_surrogate(json, "89abcdefABCDEF")) {
      replace(6, "\\ufffd");
    } else {
      if (json[0] == '"') in_string = !in_string;
      keep(json[0] == '\\' ? 2 : 1);
    }
  }
  return result;
}

// Reads what repr() gives for lists and dicts. NumPy leaves out the commas between the items of the outer
// list, and wraps the inner ones in array(..., dtype=object). A table's structs have None for the fields that
// they lack.
class LiteralReader {
 public:
  explicit LiteralReader(std::string_view text) : rest_(text) {}

  Row whole() {
    Row row = value(0);
    expect(!take(",") && rest_.empty());
    return row;
  }

 private:
  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  void expect(bool is_so) const {
    if (!is_so) fail("it is neither JSON nor a list as Python prints it, at ", excerpt(rest_.substr(0, 40)));
  }

  Row value(int depth) {
    require(depth < kMostOrderedDepth, "it is nested more than ", kMostOrderedDepth, " deep");
    Row result;
    if (take("array(")) {
      result = value(depth + 1);
      rest_.remove_prefix(std::min(rest_.find(')'), rest_.size()));
      expect(take(")"));
    } else if (take("[")) {
      for (result = Row::array(); !take("]"); take(",")) result.push_back(value(depth + 1));
    } else if (take("{")) {
      for (result = Row::object(); !take("}"); take(",")) {
        const std::string key = text();
        expect(take(":") && result.size() < kMostOrderedFields);
        Row field = value(depth + 1);
        // `datasets` keeps the parts of a tool whose fields vary as JSON.
        if ((key == "parameters" || key == "properties") && field.is_string() &&
            field.get_ref<const std::string&>().starts_with('{'))
          field = parse_row(field.get_ref<const std::string&>());
        if (!field.is_null()) result[key] = std::move(field);
      }
    } else if (rest_.starts_with('\'') || rest_.starts_with('"')) {
      result = text();
    } else if (rest_.starts_with("True") || rest_.starts_with("False")) {
      result = take("True") || !take("False");
    } else if (!take("None") && !take("nan")) {
      const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("+-.0123456789e"));
      expect(!digits.empty() && !digits.starts_with('.') && take(digits));
      result = parse_ordered(std::string(digits) + (digits.ends_with('.') ? "0" : ""));
    }
    return result;
  }

  std::string text() {
    const char quote = take("'") ? '\'' : '"';
    expect(quote == '\'' || take("\""));
    std::string result;
    for (const auto next = [&] { return expect(!rest_.empty()), std::exchange(rest_, rest_.substr(1))[0]; };
         ;) {
      char c = next();
      if (c == quote) return result;
      const bool is_escaped = c == '\\';
      if (is_escaped) c = next();
      const size_t digits = !is_escaped ? 0 : c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
      if (digits == 0) {
        result += !is_escaped ? c : c == 'n' ? '\n' : c == 't' ? '\t' : c == 'r' ? '\r' : c;
        continue;
      }
      uint32_t code = 0;
      expect(digits <= rest_.size() &&
             std::from_chars(rest_.data(), rest_.data() + digits, code, 16).ptr == rest_.data() + digits &&
             code <= 0x10FFFF);
      rest_.remove_prefix(digits);
      append_utf8(result, 0xD800 <= code && code < 0xE000 ? 0xFFFD : code);
    }
  }

  std::string_view rest_;
};

}  // namespace

Row parse_row(std::string_view json) {
  try {
    return parse_ordered(json);
  } catch (const Json::parse_error&) {
    return parse_ordered(repair_python_json(json));
  }
}

Row parse_cell(std::string_view text) {
  try {
    return parse_row(text);
  } catch (const Json::parse_error&) {
    return LiteralReader(text).whole();
  }
}

}  // namespace ft::detail
