// A template as a tree of statements and expressions.
#pragma once

#include <deque>
#include <map>

#include "flashtape/models/chat/jinja/value.h"

namespace ft::detail::jinja {

struct Node {
  // Each comment names the parts. A part that is left out is null.
  enum Type : uint8_t {
    constant,
    variable,
    list,
    tuple,
    dict,        // keys and values in turn
    attribute,   // the object
    item,        // the container and the key
    slice,       // the sequence, the start, the stop and the step
    call,        // what is called, and the arguments
    filter,      // the input and the arguments
    test,        // the same
    keyword,     // the value of a named argument, a parameter's default, or the dict after **
    negation,    // of `not`
    logic,       // the two sides of `and` or `or`
    comparison,  // the two sides
    arithmetic,  // operands in turn, with the operator as the word of a `keyword` around each but the first
    choice,      // the condition, and what it chooses between; as a statement, `if`
    capture,     // statements, whose output is the value
    sequence,    // statements
    output,      // the expression
    loop,        // the target, the items, the condition, the body, and the `else`
    jump,        // `break` or `continue`
    assignment,  // the target and the value
    macro,       // the body and the parameters
    generation,  // the body
  };

  Type type;
  int line;
  std::vector<const Node*> parts{};
  std::string word{};  // a name or an operator
  Value value{};       // a constant, or the name as a string
  int symbol = 0;      // a number for the name, which is the same wherever that occurs
};

// Throws an error that gives the line.
struct Syntax {
  explicit Syntax(std::string_view source);

  std::deque<Node> nodes;
  const Node* root;
  std::map<std::string, int, std::less<>> symbols{{"loop", kLoopSymbol}};
  bool has_generation = false;

  static constexpr int kLoopSymbol = 0;
};

}  // namespace ft::detail::jinja
