// A template's values, which behave as Python's do. All but a namespace are immutable.
#pragma once

#include <memory>
#include <optional>

#include "flashtape/models/chat/jinja/text.h"

namespace ft::detail::jinja {

class Value;
struct Field;
using List = Vector<Value>;
using Dict = Vector<Field>;  // in the order of insertion

class Value {
 public:
  enum class Kind : uint8_t {
    undefined,  // `text()` is the name that was missing, if there is one
    none,
    boolean,
    integer,
    real,
    text,
    list,
    tuple,
    generator,  // what `map` and `select` give: a list that is always true and has no length
    dict,
    space,   // a namespace: `integer()` is its number in the renderer
    loop,    // `list()` is what the loop goes over, and `integer()` its place in that
    macro,   // `integer()` is its number in the renderer
    method,  // `list()` is the object and the method's name
  };

  Value() = default;
  Value(std::nullptr_t) : kind_(Kind::none) {}
  Value(bool truth) : kind_(Kind::boolean), number_(truth ? 1 : 0) {}
  Value(int64_t number) : kind_(Kind::integer), number_(number) {}
  Value(double number);
  Value(Text text);
  Value(TextView text) : Value(Text(text.begin(), text.end())) {}
  Value(const char* text) : Value(text_of(text)) {}
  Value(List items, Kind kind = Kind::list);
  Value(Dict fields);
  // A value of another kind, with the object of `other`.
  Value(Kind kind, int64_t number, const Value& other);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  bool is_whole() const { return is(Kind::boolean) || is(Kind::integer); }
  bool is_number() const { return is_whole() || is(Kind::real); }
  bool is_sequence() const { return is(Kind::list) || is(Kind::tuple); }

  // Each throws if the value is of another kind.
  int64_t integer() const;
  double real() const;
  const Text& text() const;
  const List& list() const;
  const Dict& dict() const;
  // Throws that this is not what was `expected`.
  [[noreturn]] void refuse(std::string_view expected) const;

  // A copy that does not own its object, so that threads can share a constant without counting references.
  Value borrowed() const;

  // Jinja's `safe` marks a string as HTML. When another is added to it, that one is escaped.
  bool is_html = false;

 private:
  Kind kind_ = Kind::undefined;
  int16_t depth_ = 0;
  int64_t number_ = 0;
  std::shared_ptr<const void> object_;
};
using Kind = Value::Kind;

struct Field {
  Value key, value;
};

const Value* find_field(const Dict& fields, const Value& key);
void set_field(Dict& fields, const Value& key, Value value);

bool is_true(const Value& value);
bool equal(const Value& a, const Value& b);
bool less(const Value& a, const Value& b);
bool contains(const Value& container, const Value& item);
// What a loop goes over: a value whose list() has the items, a dict's keys, or a string's letters.
Value iterated(const Value& value);

// `symbol` is one of + - * / // % ** ~.
Value calculate(std::string_view symbol, const Value& a, const Value& b);
// The item at an index or a key, which is undefined if there is none.
Value item_of(const Value& container, const Value& key);
Value slice_of(const Value& sequence, const Value& start, const Value& stop, const Value& step);

// printing.cpp. These append Python's str() and json.dumps().
void print(const Value& value, Text& out);
Text printed(const Value& value);
struct JsonStyle {
  bool ensure_ascii = false, sort_keys = false;
  std::optional<Text> indent{};
  Text comma = text_of(", "), colon = text_of(": ");
};
void print_json(const Value& value, const JsonStyle& style, Text& out, int depth = 0);

}  // namespace ft::detail::jinja
