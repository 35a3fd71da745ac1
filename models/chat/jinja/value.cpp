#include "flashtape/models/chat/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace ft::detail::jinja {
namespace {

// Freeing and printing a value recurse, so its depth is limited.
int16_t one_deeper(int depth) {
  const Nested level(depth);
  return static_cast<int16_t>(depth);
}

template <class T>
std::shared_ptr<const T> shared(T object) {
  return std::allocate_shared<T>(Metered<T>(), std::move(object));
}

template <class Items>
Items joined(const Items& a, const Items& b) {
  Items both;
  both.reserve(a.size() + b.size());
  both.insert(both.end(), a.begin(), a.end());
  both.insert(both.end(), b.begin(), b.end());
  return both;
}

template <class Items>
Items repeated(const Items& items, int64_t times) {
  Items all;
  for (int64_t i = 0; i < times && !items.empty(); ++i) all.insert(all.end(), items.begin(), items.end());
  return all;
}

Text as_html(const Value& value) {
  if (value.is_html) return value.text();
  constexpr std::array kEntities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  Text html;
  for (const Letter& letter : value.text()) {
    const size_t which = std::u32string_view(U"&<>'\"").find(letter.code);
    which == kNowhere ? html.push_back(letter) : append(html, kEntities.at(which), letter.source);
  }
  return html;
}

Value add_texts(const Value& a, const Value& b) {
  if (!a.is_html && !b.is_html) return joined(a.text(), b.text());
  Value sum = joined(as_html(a), as_html(b));
  sum.is_html = true;
  return sum;
}

// Division rounds down, and a remainder has the divisor's sign.
int64_t calculate_whole(std::string_view symbol, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflows = false;
  if (symbol == "+") overflows = __builtin_add_overflow(a, b, &result);
  if (symbol == "-") overflows = __builtin_sub_overflow(a, b, &result);
  if (symbol == "*") overflows = __builtin_mul_overflow(a, b, &result);
  for (int64_t i = 0; symbol == "**" && i < b && !overflows; ++i, spend(1))
    overflows = __builtin_mul_overflow(result, a, &result);
  const bool divides = symbol == "//" || symbol == "%";
  require(!overflows && !(divides && a == INT64_MIN), "a number does not fit in 64 bits");
  if (!divides) return result;
  const bool is_rounded_up = a % b != 0 && (a < 0) != (b < 0);
  return symbol == "%" ? a % b + (is_rounded_up ? b : 0) : a / b - (is_rounded_up ? 1 : 0);
}

double calculate_real(std::string_view symbol, double a, double b) {
  if (symbol == "+" || symbol == "-") return symbol == "+" ? a + b : a - b;
  if (symbol == "*" || symbol == "**") return symbol == "*" ? a * b : std::pow(a, b);
  if (symbol == "/") return a / b;
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return symbol == "%" ? rest : std::round((a - rest) / b);
}

template <class Items>
Items sliced(const Items& items, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is(Kind::none) ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  require(stride != 0, "a slice's step is zero");
  const int64_t first = stride > 0 ? 0 : -1, last = first + size;
  const auto place = [&](const Value& index, int64_t otherwise) {
    if (index.is(Kind::none)) return otherwise;
    return std::clamp(index.integer() + (index.integer() < 0 ? size : 0), first, last);
  };
  const int64_t end = place(stop, stride > 0 ? last : first);
  Items result;
  for (int64_t at = place(start, stride > 0 ? first : last); stride > 0 ? at < end : at > end; at += stride)
    result.push_back(items[at]);
  return result;
}

}  // namespace

Value::Value(double number) : kind_(Kind::real), number_(std::bit_cast<int64_t>(number)) {}
Value::Value(Text text) : kind_(Kind::text), object_(shared(std::move(text))) {}

Value::Value(List items, Kind kind) : kind_(kind) {
  spend(items.size() / 4);
  for (const Value& item : items) depth_ = std::max(depth_, item.depth_);
  depth_ = one_deeper(depth_);
  object_ = shared(std::move(items));
}

Value::Value(Dict fields) : kind_(Kind::dict) {
  for (const auto& [key, value] : fields) depth_ = std::max({depth_, key.depth_, value.depth_});
  depth_ = one_deeper(depth_);
  object_ = shared(std::move(fields));
}

Value::Value(Kind kind, int64_t number, const Value& other)
    : kind_(kind), depth_(other.depth_), number_(number), object_(other.object_) {
  if (kind == Kind::undefined && !other.is(Kind::text)) object_.reset();
}

Value Value::borrowed() const {
  Value copy;
  copy.kind_ = kind_;
  copy.number_ = number_;
  copy.object_ = std::shared_ptr<const void>(std::shared_ptr<const void>(), object_.get());
  return copy;
}

void Value::refuse(std::string_view expected) const {
  constexpr std::array kNames{"undefined",   "none",   "a boolean", "an integer",  "a float",
                              "a string",    "a list", "a tuple",   "a generator", "a dict",
                              "a namespace", "a loop", "a macro",   "a method"};
  if (!is_defined() && object_)
    fail("'", utf8_of(*static_cast<const Text*>(object_.get())).substr(0, 60), "' is undefined");
  fail("expected ", expected, ", got ", kNames.at(static_cast<size_t>(kind_)));
}

int64_t Value::integer() const {
  if (!is_whole() && kind_ < Kind::space) refuse("an integer");
  return number_;
}

double Value::real() const {
  if (!is_number()) refuse("a number");
  return is(Kind::real) ? std::bit_cast<double>(number_) : static_cast<double>(number_);
}

const Text& Value::text() const {
  if (!is(Kind::text)) refuse("a string");
  return *static_cast<const Text*>(object_.get());
}

const List& Value::list() const {
  if (!is_sequence() && !is(Kind::generator) && !is(Kind::loop) && !is(Kind::method)) refuse("a list");
  return *static_cast<const List*>(object_.get());
}

const Dict& Value::dict() const {
  if (!is(Kind::dict)) refuse("a dict");
  return *static_cast<const Dict*>(object_.get());
}

const Value* find_field(const Dict& fields, const Value& key) {
  const auto found = std::ranges::find_if(fields, [&](const Field& field) { return equal(field.key, key); });
  return found == fields.end() ? nullptr : &found->value;
}

void set_field(Dict& fields, const Value& key, Value value) {
  for (Field& field : fields) {
    if (equal(field.key, key)) return void(field.value = std::move(value));
  }
  fields.push_back({key, std::move(value)});
}

bool is_true(const Value& value) {
  if (value.is_number()) return value.real() != 0;
  if (value.is(Kind::text)) return !value.text().empty();
  if (value.is_sequence()) return !value.list().empty();
  return value.is(Kind::dict) ? !value.dict().empty() : value.kind() > Kind::none;
}

bool equal(const Value& a, const Value& b) {
  spend(1);
  if (a.is_number() && b.is_number())
    return a.is_whole() && b.is_whole() ? a.integer() == b.integer() : a.real() == b.real();
  if (a.kind() != b.kind()) return false;
  if (a.is(Kind::text)) return a.text().size() == b.text().size() && starts_with(a.text(), b.text());
  if (a.is_sequence()) return std::ranges::equal(a.list(), b.list(), equal);
  if (!a.is(Kind::dict))
    return a.kind() <= Kind::none || ((a.is(Kind::space) || a.is(Kind::macro)) && a.integer() == b.integer());
  return a.dict().size() == b.dict().size() && std::ranges::all_of(a.dict(), [&](const Field& field) {
           const Value* other = find_field(b.dict(), field.key);
           return other != nullptr && equal(field.value, *other);
         });
}

bool less(const Value& a, const Value& b) {
  spend(1);
  if (a.is(Kind::text)) {
    spend(a.text().size() / 16);
    return std::ranges::lexicographical_compare(a.text(), b.text(), {}, &Letter::code, &Letter::code);
  }
  if (!a.is_sequence()) return a.is_whole() && b.is_whole() ? a.integer() < b.integer() : a.real() < b.real();
  const auto [in_a, in_b] = std::ranges::mismatch(a.list(), b.list(), equal);
  return in_b != b.list().end() && (in_a == a.list().end() || less(*in_a, *in_b));
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::text)) return find(container.text(), item.text()) != kNowhere;
  if (container.is(Kind::dict)) return find_field(container.dict(), item) != nullptr;
  const Value all = iterated(container);
  return std::ranges::any_of(all.list(), [&](const Value& other) { return equal(other, item); });
}

Value iterated(const Value& value) {
  if (value.is_sequence() || value.is(Kind::generator)) return value;
  List items;
  if (value.is(Kind::text)) {
    for (const Letter& letter : value.text()) items.emplace_back(Text{letter});
  } else if (value.is(Kind::dict)) {
    for (const Field& field : value.dict()) items.push_back(field.key);
  } else if (value.is_defined()) {
    value.refuse("something to loop over");
  }
  return items;
}

Value calculate(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "~") {
    Text text = printed(a);
    print(b, text);
    return text;
  }
  if (symbol == "+" && a.is(Kind::text)) return add_texts(a, b);
  if (symbol == "+" && a.is_sequence()) {
    if (b.kind() != a.kind()) b.refuse(a.is(Kind::list) ? "a list" : "a tuple");
    return {joined(a.list(), b.list()), a.kind()};
  }
  if (symbol == "*" && a.is_whole() && !b.is_number()) return calculate(symbol, b, a);
  if (symbol == "*" && a.is(Kind::text)) return repeated(a.text(), b.integer());
  if (symbol == "*" && a.is_sequence()) return {repeated(a.list(), b.integer()), a.kind()};
  require(symbol != "%" || !a.is(Kind::text), "formatting a string with % is not implemented");
  require(b.real() != 0 || (symbol[0] != '/' && symbol != "%"), "it divides by zero");
  if (a.is_whole() && b.is_whole() && symbol != "/" && !(symbol == "**" && b.integer() < 0))
    return calculate_whole(symbol, a.integer(), b.integer());
  return calculate_real(symbol, a.real(), b.real());
}

Value item_of(const Value& container, const Value& key) {
  if (!container.is_defined()) container.refuse("something with items");
  if (container.is(Kind::dict)) {
    if (const Value* found = find_field(container.dict(), key)) return *found;
  } else if (key.is_whole() && (container.is(Kind::text) || container.is_sequence())) {
    const int64_t size =
        container.is_sequence() ? std::ssize(container.list()) : std::ssize(container.text());
    const int64_t at = key.integer() + (key.integer() < 0 ? size : 0);
    if (0 <= at && at < size)
      return container.is_sequence() ? container.list()[at] : Value(Text{container.text()[at]});
  }
  return {Kind::undefined, 0, key};
}

Value slice_of(const Value& sequence, const Value& start, const Value& stop, const Value& step) {
  if (sequence.is(Kind::text)) return sliced(sequence.text(), start, stop, step);
  if (!sequence.is_sequence()) sequence.refuse("a string or a list to slice");
  return {sliced(sequence.list(), start, stop, step), sequence.kind()};
}

}  // namespace ft::detail::jinja
