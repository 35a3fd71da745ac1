// Jinja's filters and tests, and Python's methods, as far as chat templates use them. Any other name is an
// error.
#pragma once

#include "flashtape/models/chat/jinja/value.h"

namespace ft::detail::jinja {

struct Arguments {
  List positional{};
  Dict named{};
};

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& input, const Arguments& arguments);
// `symbol` is one of == != < <= > >= in.
bool compare(std::string_view symbol, const Value& a, const Value& b);

bool has_method(const Value& object, std::string_view name);
Value call_method(const Value& object, std::string_view name, const Arguments& arguments);

}  // namespace ft::detail::jinja
