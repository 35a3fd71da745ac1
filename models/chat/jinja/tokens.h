// Cuts a template into tokens, and trims its white space as transformers' settings for Jinja do.
#pragma once

#include "flashtape/models/chat/jinja/value.h"

namespace ft::detail::jinja {

struct Token {
  // `output` and `statement` are the opening {{ and {%, and `close` is the end of either.
  enum Type : uint8_t { data, output, statement, close, name, constant, symbol, end };

  Type type;
  int line;
  std::string word{};  // a name or a symbol
  Value value{};       // of data or a constant
};

// The last token has the type `end`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace ft::detail::jinja
