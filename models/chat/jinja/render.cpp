#include "flashtape/models/chat/jinja/render.h"

#include <algorithm>
#include <array>

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/jinja/builtins.h"

namespace ft::detail::jinja {
namespace {

// The whole template, one pass of a loop, one call of a macro and one captured block each have a scope. `if`
// has none.
struct Scope {
  const Scope* outer = nullptr;
  Vector<std::pair<int, Value>> variables{};
  Vector<size_t> macros{};  // that were defined here

  const Value* find(int symbol) const {
    spend(variables.size() / 16);
    for (const auto& [own, value] : variables) {
      if (own == symbol) return &value;
    }
    return outer != nullptr ? outer->find(symbol) : nullptr;
  }
  void set(int symbol, Value value) {
    spend(variables.size() / 16);
    for (auto& [own, old] : variables) {
      if (own == symbol) return void(old = std::move(value));
    }
    if (variables.empty()) variables.reserve(8);
    variables.emplace_back(symbol, std::move(value));
  }
};

Value attribute_of_loop(const Value& loop, std::string_view name) {
  const int64_t at = loop.integer(), size = std::ssize(loop.list());
  if (name == "index0" || name == "index") return at + (name == "index" ? 1 : 0);
  if (name == "first" || name == "last") return at == (name == "first" ? 0 : size - 1);
  if (name == "revindex0" || name == "revindex") return size - at - (name == "revindex" ? 0 : 1);
  if (name == "length") return size;
  require(name == "previtem" || name == "nextitem", "loop.", name, " is not implemented");
  const int64_t other = at + (name == "previtem" ? -1 : 1);
  return 0 <= other && other < size ? loop.list()[other] : Value();
}

Value range(const List& bounds) {
  require(!bounds.empty() && bounds.size() <= 3, "range takes one to three arguments");
  const Value step = bounds.size() == 3 ? bounds[2] : int64_t{1}, &stop = bounds[bounds.size() == 1 ? 0 : 1];
  require(step.integer() != 0, "a range's step is zero");
  List numbers;
  for (Value at = bounds.size() == 1 ? 0 : bounds[0].integer();
       step.integer() > 0 ? at.integer() < stop.integer() : at.integer() > stop.integer();
       at = calculate("+", at, step)) {
    require(numbers.size() < 100'000, "a range has over 100,000 numbers");  // as in Jinja's sandbox
    numbers.push_back(at);
  }
  return numbers;
}

Dict dict_of(const Arguments& arguments) {
  Dict fields;
  for (const Value& given : arguments.positional) {
    for (const Value all = iterated(given); const Value& item : all.list()) {
      given.is(Kind::dict) ? set_field(fields, item, item_of(given, item))
                           : set_field(fields, item_of(item, int64_t{0}), item_of(item, int64_t{1}));
    }
  }
  for (const auto& [key, value] : arguments.named) set_field(fields, key, value);
  return fields;
}

class Renderer {
 public:
  Renderer(const Syntax& syntax, const Inputs& inputs) : syntax_(syntax), inputs_(inputs) {}

  Text run() try {
    Scope scope;
    for (const auto& [name, value] : inputs_.variables) {
      if (const auto found = syntax_.symbols.find(name); found != syntax_.symbols.end())
        scope.set(found->second, value);
    }
    for (const char* name : kFunctions) {
      if (const auto found = syntax_.symbols.find(name);
          found != syntax_.symbols.end() && scope.find(found->second) == nullptr)
        scope.set(found->second, {List{nullptr, name}, Kind::method});
    }
    Text out;
    execute(*syntax_.root, scope, out);
    if (std::ssize(out) > kMostLetters + 16 * inputs_.size) throw OverLimit("it writes too long a text");
    return out;
  } catch (const OverLimit& error) {
    throw OverLimit(join("line ", line_, ": ", error.what()));
  } catch (const Error& error) {
    fail("line ", line_, ": ", error.what());
  }

 private:
  static constexpr std::array kFunctions{"namespace", "dict", "range", "raise_exception", "strftime_now"};
  static constexpr int64_t kMostLetters = 1 << 18;
  enum class Flow : uint8_t { go_on, next_pass, leave_loop };
  struct Macro {
    const Node* node;
    const Scope* scope;  // null once that has ended
  };

  Flow execute(const Node& node, Scope& scope, Text& out) {
    const Nested level(depth_);
    spend(1);
    const auto& parts = node.parts;
    switch (node.type) {
      case Node::sequence:
        for (const Node* statement : parts) {
          if (const Flow flow = execute(*statement, scope, out); flow != Flow::go_on) return flow;
        }
        break;
      case Node::choice:
        if (const Node* branch = parts[is_true(evaluate(*parts[0], scope)) ? 1 : 2])
          return execute(*branch, scope, out);
        break;
      case Node::output: print(evaluate(*parts[0], scope), out); break;
      case Node::assignment: assign(*parts[0], evaluate(*parts[1], scope), scope); break;
      case Node::loop: return loop(node, scope, out);
      case Node::jump: return node.word == "break" ? Flow::leave_loop : Flow::next_pass;
      case Node::macro:
        scope.macros.push_back(macros_.size());
        scope.set(node.symbol, {Kind::macro, std::ssize(macros_), {}});
        macros_.push_back({&node, &scope});
        break;
      default: append(out, generated(captured(*parts[0], Scope{&scope})));
    }
    return Flow::go_on;
  }

  Flow execute_within(const Node& body, Scope scope, Text& out) {
    const Flow flow = execute(body, scope, out);
    for (const size_t macro : scope.macros) macros_[macro].scope = nullptr;
    return flow;
  }

  Text captured(const Node& body, Scope scope) {
    Text text;
    require(execute_within(body, std::move(scope), text) == Flow::go_on, "break or continue is out of place");
    return text;
  }

  static Text generated(Text text) {
    for (Letter& letter : text) letter.is_generated = 1;
    if (!text.empty()) text[0].opens_generation = 1;
    return text;
  }

  Flow loop(const Node& node, Scope& scope, Text& out) {
    const auto scope_with = [&](const Value& item) {
      Scope inner{&scope};
      assign(*node.parts[0], item, inner);
      return inner;
    };
    Value items = iterated(evaluate(*node.parts[1], scope));
    if (const Node* condition = node.parts[2]) {
      List kept;
      for (const Value& item : items.list()) {
        if (is_true(evaluate(*condition, scope_with(item)))) kept.push_back(item);
      }
      items = kept;
    }
    for (int64_t at = 0; at < std::ssize(items.list()); ++at) {
      Scope inner = scope_with(items.list()[at]);
      inner.set(Syntax::kLoopSymbol, {Kind::loop, at, items});
      if (execute_within(*node.parts[3], std::move(inner), out) == Flow::leave_loop) break;
    }
    return items.list().empty() && node.parts[4] != nullptr ? execute_within(*node.parts[4], {&scope}, out)
                                                            : Flow::go_on;
  }

  void assign(const Node& target, Value value, Scope& scope) {
    if (target.type == Node::variable) return scope.set(target.symbol, std::move(value));
    if (target.type == Node::attribute) {
      const Value space = evaluate(*target.parts[0], scope);
      if (!space.is(Kind::space)) space.refuse("a namespace to set an attribute of");
      return set_field(spaces_[space.integer()], target.value.borrowed(), std::move(value));
    }
    const Value items = iterated(value);
    require(items.list().size() == target.parts.size(), "expected ", target.parts.size(),
            " values to unpack, got ", items.list().size());
    for (size_t i = 0; i < target.parts.size(); ++i) assign(*target.parts[i], items.list()[i], scope);
  }

  Value evaluate(const Node& node, const Scope& scope) {
    const Nested level(depth_);
    spend(1);
    line_ = node.line;
    const auto part = [&](size_t i) { return evaluate(*node.parts[i], scope); };
    switch (node.type) {
      case Node::constant: return node.value.borrowed();
      case Node::variable: {
        const Value* found = scope.find(node.symbol);
        return found != nullptr ? *found : Value(Kind::undefined, 0, node.value.borrowed());
      }
      case Node::attribute: return attribute(part(0), node.word, node.value.borrowed());
      case Node::item: {
        const Value container = part(0), key = part(1), found = item_of(container, key);
        return found.is_defined() || !key.is(Kind::text) ? found
                                                         : attribute(container, utf8_of(key.text()), key);
      }
      case Node::slice: return slice_of(part(0), part(1), part(2), part(3));
      case Node::negation: return !is_true(part(0));
      case Node::logic: {
        const Value left = part(0);
        return is_true(left) == (node.word == "or") ? left : part(1);
      }
      case Node::comparison: {
        const Value left = part(0);
        return compare(node.word, left, part(1));
      }
      case Node::choice: return is_true(part(0)) ? part(1) : node.parts[2] != nullptr ? part(2) : Value();
      case Node::capture: return captured(*node.parts[0], {&scope});
      case Node::arithmetic: return arithmetic(node, scope);
      case Node::list:
      case Node::tuple:
      case Node::dict: return literal(node, scope);
      default: return invocation(node, scope);
    }
  }

  Value arithmetic(const Node& node, const Scope& scope) {
    Value result = evaluate(*node.parts[0], scope);
    for (const Node* step : std::span(node.parts).subspan(1))
      result = calculate(step->word, result, evaluate(*step->parts[0], scope));
    return result;
  }

  Value literal(const Node& node, const Scope& scope) {
    List items;
    items.reserve(node.parts.size());
    for (const Node* part : node.parts) items.push_back(evaluate(*part, scope));
    if (node.type != Node::dict)
      return {std::move(items), node.type == Node::list ? Kind::list : Kind::tuple};
    Dict fields;
    for (size_t i = 0; i < items.size(); i += 2) set_field(fields, items[i], items[i + 1]);
    return fields;
  }

  // As in Python, a dict's methods hide its items of the same names.
  Value attribute(const Value& object, std::string_view name, const Value& key) {
    if (object.is(Kind::loop)) return attribute_of_loop(object, name);
    if (has_method(object, name)) return {List{object, key}, Kind::method};
    const Value* found = object.is(Kind::space) ? find_field(spaces_[object.integer()], key) : nullptr;
    return found != nullptr ? *found : item_of(object, key);
  }

  // A filter, a test or a call.
  Value invocation(const Node& node, const Scope& scope) {
    const Node& first = *node.parts[0];
    const bool is_method = node.type == Node::call && first.type == Node::attribute;
    const Value subject = evaluate(is_method ? *first.parts[0] : first, scope);
    Arguments arguments;
    for (const Node* argument : std::span(node.parts).subspan(1)) {
      if (argument->type != Node::keyword) {
        arguments.positional.push_back(evaluate(*argument, scope));
      } else if (argument->word == "**") {
        for (const Value all = evaluate(*argument->parts[0], scope); const auto& [key, value] : all.dict())
          set_field(arguments.named, key, value);
      } else {
        set_field(arguments.named, argument->value.borrowed(), evaluate(*argument->parts[0], scope));
      }
    }
    if (node.type == Node::filter) return apply_filter(node.word, subject, arguments);
    if (node.type == Node::test) return apply_test(node.word, subject, arguments);
    if (is_method && !subject.is_defined()) subject.refuse("something with methods");
    return is_method ? call_method(subject, first.word, arguments) : call(subject, arguments);
  }

  Value call(const Value& callee, const Arguments& arguments) {
    if (callee.is(Kind::macro)) return call_macro(macros_[callee.integer()], arguments);
    if (!callee.is(Kind::method)) callee.refuse("something to call");
    const std::string name = utf8_of(callee.list()[1].text());
    if (!callee.list()[0].is(Kind::none)) return call_method(callee.list()[0], name, arguments);
    if (name == "range") return range(arguments.positional);
    if (name == "dict") return dict_of(arguments);
    if (name == "namespace") {
      spaces_.push_back(dict_of(arguments));
      return {Kind::space, std::ssize(spaces_) - 1, {}};
    }
    require(arguments.positional.size() == 1, name, " takes one argument");
    const std::string text = utf8_of(printed(arguments.positional[0])).substr(0, 500);
    if (name == "raise_exception") fail("it says ", to_text(Json(text)));
    std::array<char, 1024> date{};
    spend(20);
    return text_of({date.data(), std::strftime(date.data(), date.size(), text.c_str(), &inputs_.now)});
  }

  Value call_macro(Macro macro, const Arguments& arguments) {
    const auto parameters = std::span(macro.node->parts).subspan(1);
    require(macro.scope != nullptr, "calling a macro outside its scope is not implemented");
    Scope scope{macro.scope};
    size_t used = 0;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Node& parameter = *parameters[i];
      const Value* given = i < arguments.positional.size() ? &arguments.positional[i]
                                                           : find_field(arguments.named, parameter.value);
      used += given != nullptr ? 1 : 0;
      scope.set(parameter.symbol, given != nullptr ? *given
                                  : parameter.parts[0] != nullptr
                                      ? evaluate(*parameter.parts[0], scope)
                                      : Value(Kind::undefined, 0, parameter.value.borrowed()));
    }
    require(used == arguments.positional.size() + arguments.named.size(), "the macro ", macro.node->word,
            " has no parameter for one of its arguments");
    return captured(*macro.node->parts[0], std::move(scope));
  }

  const Syntax& syntax_;
  const Inputs& inputs_;
  // Values name these by their numbers, so a namespace that holds itself makes no cycle of owners.
  Vector<Dict> spaces_;
  Vector<Macro> macros_;
  int depth_ = 0, line_ = 1;
};

}  // namespace

Text render(const Syntax& syntax, const Inputs& inputs) {
  const Allowance allowance(inputs.size);
  return Renderer(syntax, inputs).run();
}

}  // namespace ft::detail::jinja
