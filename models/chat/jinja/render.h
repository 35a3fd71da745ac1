// Runs a template as transformers does. It can reach nothing but its variables and the date.
#pragma once

#include <ctime>

#include "flashtape/models/chat/jinja/syntax.h"

namespace ft::detail::jinja {

struct Inputs {
  std::vector<std::pair<std::string, Value>> variables{};
  std::tm now{};     // for strftime_now()
  int64_t size = 0;  // of the variables, in about their bytes as JSON; the limits grow with it
};

// Throws an error that gives the line.
Text render(const Syntax& syntax, const Inputs& inputs);

}  // namespace ft::detail::jinja
