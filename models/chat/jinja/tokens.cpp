#include "flashtape/models/chat/jinja/tokens.h"

#include <algorithm>
#include <charconv>

#include "flashtape/core/files/utf8.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft::detail::jinja {
namespace {

constexpr std::string_view kDigits = "0123456789";

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() try {
    while (!rest_.empty()) {
      size_t at = rest_.find('{');
      while (at < rest_.size() && rest_.substr(at + 1, 1).find_first_of("{%#") != 0)
        at = rest_.find('{', at + 1);
      add_data(std::min(at, rest_.size()));
      if (take("{#"))
        skip_comment();
      else if (!rest_.empty())
        add_tag();
    }
    add(Token::end);
    return std::move(tokens_);
  } catch (const Error& error) {
    fail("line ", line_, ": ", error.what());
  }

 private:
  void add(Token::Type type, std::string_view word = "", Value value = {}) {
    tokens_.push_back({type, line_, std::string(word), std::move(value)});
  }
  std::string_view advance(size_t bytes) {
    const std::string_view passed = rest_.substr(0, bytes);
    line_ += static_cast<int>(std::ranges::count(passed, '\n'));
    rest_.remove_prefix(passed.size());
    return passed;
  }
  bool take(std::string_view word) { return rest_.starts_with(word) && !advance(word.size()).empty(); }
  void skip_spaces() {
    while (!rest_.empty() && is_space(decode_utf8(rest_).code)) advance(decode_utf8(rest_).bytes);
  }

  // A tag that opens with "-" takes the white space before it. A statement or a comment takes its own
  // indentation, unless it opens with "+".
  void add_data(size_t bytes) {
    const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    const Text whole = text_of(advance(bytes));
    TextView text = whole;
    const std::string_view sign = rest_.empty() ? "+" : rest_.substr(2, 1);
    if (sign == "-") {
      text = stripped(text, Ends::right);
    } else if (sign != "+" && !rest_.starts_with("{{")) {
      size_t size = text.size();
      while (size > 0 && text[size - 1].code != '\n' && is_space(text[size - 1].code)) --size;
      if (size == 0 ? starts_line : text[size - 1].code == '\n') text = text.first(size);
    }
    if (!text.empty()) add(Token::data, "", text);
  }

  // A tag that closes with "-" takes the white space after it. A statement or a comment takes a line end,
  // unless it closes with "+".
  bool take_close(const std::string& close) {
    if (take("-" + close)) return skip_spaces(), true;
    if (close != "}}" && take("+" + close)) return true;
    if (!take(close)) return false;
    if (close != "}}") take("\n");
    return true;
  }

  void skip_comment() {
    if (!take("-")) take("+");
    const size_t end = rest_.find("#}");
    require(end != std::string_view::npos, "a comment does not end");
    advance(end - (end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? 1 : 0));
    take_close("#}");
  }

  void add_tag() {
    const bool is_output = advance(2) == "{{";
    if (!take("-")) take("+");
    add(is_output ? Token::output : Token::statement);
    for (int braces = 0; skip_spaces(), braces > 0 || !take_close(is_output ? "}}" : "%}");) {
      require(!rest_.empty(), "a tag does not end");
      braces += rest_[0] == '{' ? 1 : rest_[0] == '}' ? -1 : 0;
      add_token();
    }
    add(Token::close);
  }

  void add_token() {
    const auto is_in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    if (rest_[0] == '"' || rest_[0] == '\'') return add_string();
    if (kDigits.find(rest_[0]) != kNowhere) return add_number();
    if (is_in_name(rest_[0]))
      return add(Token::name, advance(std::ranges::find_if_not(rest_, is_in_name) - rest_.begin()));
    for (const char* pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (take(pair)) return add(Token::symbol, pair);
    }
    add(Token::symbol, advance(decode_utf8(rest_).bytes));
  }

  void add_number() {
    const auto is_digit = [&](size_t at) { return at < rest_.size() && kDigits.find(rest_[at]) != kNowhere; };
    const size_t digits = std::min(rest_.find_first_not_of(kDigits), rest_.size());
    const bool is_real =
        tokens_.back().word != "." &&  // as in messages.0.1
        ((rest_.substr(digits, 1) == "." && is_digit(digits + 1)) || rest_.substr(digits, 1) == "e");
    int64_t whole = 0;
    double real = 0;
    const auto [end, error] = is_real ? std::from_chars(rest_.begin(), rest_.end(), real)
                                      : std::from_chars(rest_.begin(), rest_.end(), whole);
    require(error == std::errc(), "a number does not fit in 64 bits");
    advance(end - rest_.begin());
    add(Token::constant, "", is_real ? Value(real) : Value(whole));
  }

  // Strings that follow one another are one string.
  void add_string() {
    Text text;
    while (rest_.starts_with('"') || rest_.starts_with('\'')) {
      for (const std::string_view quote = advance(1); !take(quote);) {
        require(!rest_.empty(), "a string does not end");
        if (take("\\\n")) continue;
        text.push_back({take("\\") ? escaped() : decode_utf8(advance(decode_utf8(rest_).bytes)).code});
      }
      skip_spaces();
    }
    add(Token::constant, "", std::move(text));
  }

  // What follows a backslash, as in Python.
  char32_t escaped() {
    const char c = rest_.empty() ? ' ' : rest_[0];
    if (const size_t at = std::string_view("\\'\"abfnrtv").find(c); at != kNowhere)
      return advance(1), U"\\'\"\a\b\f\n\r\t\v"[at];
    require(c != 'N', "the escape \\N is not implemented");
    const bool is_octal = '0' <= c && c <= '7';
    const size_t size = is_octal ? 3 : c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    if (size == 0) return '\\';
    if (!is_octal) advance(1);
    const std::string_view digits = rest_.substr(0, size);
    uint32_t code = 0;
    const size_t taken =
        std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr - digits.begin();
    require((is_octal || taken == size) && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF),
            "an escape in a string is no character");
    advance(taken);
    return code;
  }

  std::string_view source_, rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  require_utf8(source);
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace ft::detail::jinja
