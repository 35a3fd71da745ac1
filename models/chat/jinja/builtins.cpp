#include "flashtape/models/chat/jinja/builtins.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <unordered_map>

#include "flashtape/core/files/json.h"

namespace ft::detail::jinja {
namespace {

// A call's input, and its arguments in the order of the parameters. Those that were left out are undefined.
struct Call {
  const Value& operator[](size_t i) const { return bound.at(i); }
  bool has(size_t i) const { return bound.at(i).kind() > Kind::none; }
  int64_t count(size_t i) const {
    return has(i) && bound.at(i).integer() >= 0 ? bound.at(i).integer() : INT64_MAX;
  }

  const Value& input;
  const Arguments& arguments;
  std::array<Value, 4> bound{};
};

struct Builtin {
  // Its parameters' names. With "*" as the first, it takes any number of arguments.
  std::vector<const char*> parameters;
  Value (*function)(const Call&);
};
using Builtins = std::unordered_map<std::string_view, Builtin>;

Value invoke(const Builtins& table, const char* what, std::string_view name, const Value& input,
             const Arguments& arguments) {
  const auto found = table.find(name);
  if (found == table.end()) fail("the ", what, " ", excerpt(name), " is not implemented");
  const std::vector<const char*>& parameters = found->second.parameters;
  Call call{input, arguments};
  const bool takes_any = !parameters.empty() && *parameters[0] == '*';
  const size_t given = arguments.positional.size();
  require(takes_any || given <= parameters.size(), "the ", what, " ", name, " takes at most ",
          parameters.size(), " arguments");
  std::copy_n(arguments.positional.begin(), takes_any ? std::min<size_t>(given, 1) : given,
              call.bound.begin());
  for (const auto& [key, value] : arguments.named) {
    const std::string word = utf8_of(key.text());
    const auto place = std::ranges::find(parameters, word);
    require(place != parameters.end(), "the argument ", word, " of the ", what, " ", name,
            " is not implemented");
    call.bound.at(place - parameters.begin()) = value;
  }
  return found->second.function(call);
}

// Gives each letter the case that `is_upper(the letter before it, or 0)` chooses.
Text recased(TextView text, bool (*is_upper)(char32_t before)) {
  spend(text.size() / 2);
  Text result;
  char32_t before = 0;
  for (Letter letter : text) {
    const bool upper = is_upper(std::exchange(before, letter.code));
    if (upper && letter.code == U'ß') {
      append(result, "SS", letter.source);
      continue;
    }
    letter.code = (upper ? utf8proc_toupper : utf8proc_tolower)(static_cast<int32_t>(letter.code));
    result.push_back(letter);
  }
  return result;
}

Value upper(const Call& c) {
  return recased(printed(c.input), [](char32_t) { return true; });
}
Value lower(const Call& c) {
  return recased(printed(c.input), [](char32_t) { return false; });
}
Value capitalize(const Call& c) {
  return recased(printed(c.input), [](char32_t before) { return before == 0; });
}

template <Ends kEnds>
Value strip(const Call& c) {
  return stripped(printed(c.input), kEnds, c.has(0) ? &c[0].text() : nullptr);
}

Value replace(const Call& c) {
  const Text text = printed(c.input), from = printed(c[0]), to = printed(c[1]);
  require(!from.empty(), "replacing an empty string is not implemented");
  Text result;
  size_t done = 0;
  for (int64_t left = c.count(2); left > 0; --left) {
    const size_t at = jinja::find(text, from, done);
    if (at == kNowhere) break;
    append(result, TextView(text).subspan(done, at - done));
    append(result, to);
    done = at + from.size();
  }
  append(result, TextView(text).subspan(done));
  return result;
}

// Splits at a separator, or without one at runs of white space, at most `most` times.
List split(TextView text, const Value& separator, int64_t most) {
  List parts;
  const bool at_spaces = separator.kind() <= Kind::none;
  require(at_spaces || !separator.text().empty(), "a separator is empty");
  for (;; --most) {
    if (at_spaces && (text = stripped(text, Ends::left)).empty()) return parts;
    const size_t at = most == 0   ? kNowhere
                      : at_spaces ? std::ranges::find_if(text, is_space, &Letter::code) - text.begin()
                                  : find(text, separator.text());
    parts.emplace_back(text.first(std::min(at, text.size())));
    if (at == kNowhere) return parts;
    text = text.subspan(at + (at_spaces ? 0 : separator.text().size()));
  }
}

Value reversed(const Value& sequence) { return slice_of(sequence, nullptr, nullptr, int64_t{-1}); }

Value split_from_right(const Call& c) {
  List parts = split(reversed(c.input).text(), c.has(0) ? reversed(c[0]) : c[0], c.count(1));
  for (Value& part : parts) part = reversed(part);
  return reversed(parts);
}

// The argument is a string, or a tuple of strings.
template <bool kAtEnd>
Value has_affix(const Call& c) {
  const TextView text = c.input.text();
  const auto matches = [&](const Value& affix) {
    return starts_with(kAtEnd ? text.last(std::min(text.size(), affix.text().size())) : text, affix.text());
  };
  return c[0].is(Kind::tuple) ? std::ranges::any_of(c[0].list(), matches) : matches(c[0]);
}

// Follows a path such as "function.name". Without one, it returns the item.
Value at_path(Value item, const Value& path) {
  if (!path.is(Kind::text)) return path.is_whole() ? item_of(item, path) : item;
  for (const Value& key : split(path.text(), ".", INT64_MAX)) item = item_of(item, key);
  return item;
}

Value joined(const Value& items, const Value& separator, const Value& path) {
  Text text;
  const Value all = iterated(items);
  for (const Value& item : all.list()) {
    if (&item != all.list().data()) print(separator, text);
    print(at_path(item, path), text);
  }
  return text;
}

List pairs_of(const Value& dict) {
  List pairs;
  for (const auto& [key, value] : dict.dict()) pairs.emplace_back(List{key, value}, Kind::tuple);
  return pairs;
}

// What `sort` and `unique` compare.
Value key_of(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = at_path(item, path);
  return key.is(Kind::text) && !is_true(case_sensitive) ? lower({key, {}}) : key;
}

Value sorted(List items, const Value& path, const Value& case_sensitive, const Value& reverse) {
  std::ranges::stable_sort(
      items, [&](const Value& a, const Value& b) { return is_true(reverse) ? less(b, a) : less(a, b); },
      [&](const Value& item) { return key_of(item, path, case_sensitive); });
  return items;
}

Value unique(const Call& c) {
  List items;
  Dict seen;
  for (const Value all = iterated(c.input); const Value& item : all.list()) {
    set_field(seen, key_of(item, c[1], c[0]), true);
    if (seen.size() > items.size()) items.push_back(item);
  }
  return {items, Kind::generator};
}

// The name of the filter or test that is the argument at `first`, and the arguments after that.
std::pair<std::string, Arguments> delegated(const Call& c, size_t first) {
  const List& all = c.arguments.positional;
  if (all.size() <= first) return {};
  return {utf8_of(all[first].text()), {List(all.begin() + static_cast<int64_t>(first) + 1, all.end())}};
}

template <bool kKeeps, bool kByAttribute>
Value select(const Call& c) {
  const auto [test, arguments] = delegated(c, kByAttribute ? 1 : 0);
  List items;
  for (const Value all = is_true(c.input) ? iterated(c.input) : List(); const Value& item : all.list()) {
    const Value subject = kByAttribute ? at_path(item, c[0]) : item;
    spend(1);
    if ((test.empty() ? is_true(subject) : apply_test(test, subject, arguments)) == kKeeps)
      items.push_back(item);
  }
  return {items, Kind::generator};
}

Value map(const Call& c) {
  const auto [filter, arguments] = delegated(c, 0);
  require(filter != "map", "mapping a map is not implemented");
  List items;
  for (const Value all = is_true(c.input) ? iterated(c.input) : List(); const Value& item : all.list()) {
    const Value mapped = filter.empty() ? at_path(item, c[1]) : apply_filter(filter, item, arguments);
    items.push_back(mapped.is_defined() || !c.has(2) ? mapped : c[2]);
  }
  return {items, Kind::generator};
}

Value length(const Call& c) {
  if (c.input.is(Kind::generator)) c.input.refuse("something with a length");
  return c.input.is(Kind::text) ? std::ssize(c.input.text()) : std::ssize(iterated(c.input).list());
}

std::optional<double> number_in(const Value& value) {
  if (value.is_number() || !value.is_defined()) return value.real();
  const std::string text = value.is(Kind::text) ? utf8_of(stripped(value.text(), Ends::both)) : "";
  double number = 0;
  const char* const last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), last, number);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

Value to_integer(const Call& c) {
  if (c.input.is_whole()) return c.input.integer();
  const std::optional<double> number = number_in(c.input);
  if (!number) return c[0].is_defined() ? c[0] : int64_t{0};
  require(std::abs(*number) <= 0x1p53, "a number is too large to make an integer of");
  return static_cast<int64_t>(*number);
}

Value to_json(const Call& c) {
  JsonStyle style{.ensure_ascii = is_true(c[0]), .sort_keys = is_true(c[3])};
  if (c.has(1)) {
    style.indent = (c[1].is_whole() ? calculate("*", " ", c[1]) : c[1]).text();
    style.comma = text_of(",");
  }
  if (c.has(2)) {
    style.comma = item_of(c[2], int64_t{0}).text();
    style.colon = item_of(c[2], int64_t{1}).text();
  }
  Text text;
  print_json(c.input, style, text);
  return text;
}

Value indent(const Call& c) {
  const Value margin = c[0].is(Kind::text) ? c[0] : calculate("*", " ", c.has(0) ? c[0] : int64_t{4});
  List lines = split(c.input.text(), "\n", INT64_MAX);
  for (Value& line : lines) {
    if (&line == lines.data() ? is_true(c[1]) : is_true(line) || is_true(c[2]))
      line = calculate("+", margin, line);
  }
  return joined(lines, "\n", {});
}

Value as_string(const Call& c) { return c.input.is(Kind::text) ? c.input : printed(c.input); }
Value or_default(const Call& c) {
  if (c.input.is_defined() && (is_true(c.input) || !is_true(c[1]))) return c.input;
  return c[0].is_defined() ? c[0] : "";
}
template <bool kLargest>
Value extreme(const Call& c) {
  return item_of(sorted(iterated(c.input).list(), c[1], c[0], kLargest), int64_t{0});
}

const Builtins& filters() {
  static const Builtins all{
      {"abs",
       {{},
        [](const Call& c) { return c.input.real() < 0 ? calculate("-", int64_t{0}, c.input) : c.input; }}},
      {"capitalize", {{}, capitalize}},
      {"count", {{}, length}},
      {"d", {{"default_value", "boolean"}, or_default}},
      {"default", {{"default_value", "boolean"}, or_default}},
      {"dictsort",
       {{"case_sensitive", "by", "reverse"},
        [](const Call& c) { return sorted(pairs_of(c.input), equal(c[1], "value"), c[0], c[2]); }}},
      {"first", {{}, [](const Call& c) { return item_of(iterated(c.input).list(), int64_t{0}); }}},
      {"float", {{}, [](const Call& c) -> Value { return number_in(c.input).value_or(0); }}},
      {"indent", {{"width", "first", "blank"}, indent}},
      {"int", {{"default"}, to_integer}},
      {"items",
       {{},
        [](const Call& c) -> Value {
          return {c.input.is_defined() ? pairs_of(c.input) : List(), Kind::generator};
        }}},
      {"join", {{"d", "attribute"}, [](const Call& c) { return joined(c.input, c[0], c[1]); }}},
      {"last", {{}, [](const Call& c) { return item_of(iterated(c.input), int64_t{-1}); }}},
      {"length", {{}, length}},
      {"list", {{}, [](const Call& c) -> Value { return iterated(c.input).list(); }}},
      {"lower", {{}, lower}},
      {"map", {{"*", "attribute", "default"}, map}},
      {"max", {{"case_sensitive", "attribute"}, extreme<true>}},
      {"min", {{"case_sensitive", "attribute"}, extreme<false>}},
      {"reject", {{"*"}, select<false, false>}},
      {"rejectattr", {{"*"}, select<false, true>}},
      {"replace", {{"old", "new", "count"}, replace}},
      {"reverse",
       {{},
        [](const Call& c) {
          return c.input.is(Kind::text) ? reversed(c.input)
                                        : Value(Kind::generator, 0, reversed(iterated(c.input).list()));
        }}},
      {"safe",
       {{},
        [](const Call& c) {
          Value html = as_string(c);
          html.is_html = true;
          return html;
        }}},
      {"select", {{"*"}, select<true, false>}},
      {"selectattr", {{"*"}, select<true, true>}},
      {"sort",
       {{"reverse", "case_sensitive", "attribute"},
        [](const Call& c) { return sorted(iterated(c.input).list(), c[2], c[1], c[0]); }}},
      {"string", {{}, as_string}},
      {"title",
       {{},
        [](const Call& c) -> Value {
          return recased(printed(c.input), [](char32_t before) {
            return before == 0 || is_space(before) || std::u32string_view(U"-({[<").find(before) != kNowhere;
          });
        }}},
      {"tojson", {{"ensure_ascii", "indent", "separators", "sort_keys"}, to_json}},
      {"trim", {{"chars"}, strip<Ends::both>}},
      {"unique", {{"case_sensitive", "attribute"}, unique}},
      {"upper", {{}, upper}},
  };
  return all;
}

const Builtins& methods_of(const Value& object) {
  static const Builtins of_others;
  static const Builtins of_dicts{
      {"get",
       {{"key", "default"},
        [](const Call& c) {
          const Value* found = find_field(c.input.dict(), c[0]);
          return found != nullptr ? *found : c.arguments.positional.size() > 1 ? c[1] : nullptr;
        }}},
      {"items", {{}, [](const Call& c) -> Value { return pairs_of(c.input); }}},
      {"keys", {{}, [](const Call& c) { return iterated(c.input); }}},
      {"values",
       {{},
        [](const Call& c) -> Value {
          List values;
          for (const Field& field : c.input.dict()) values.push_back(field.value);
          return values;
        }}},
  };
  static const Builtins of_texts{
      {"capitalize", {{}, capitalize}},
      {"count",
       {{"sub"},
        [](const Call& c) -> Value {
          return std::ssize(split(c.input.text(), c[0].text(), INT64_MAX)) - 1;
        }}},
      {"endswith", {{"suffix"}, has_affix<true>}},
      {"find",
       {{"sub"},
        [](const Call& c) -> Value { return static_cast<int64_t>(find(c.input.text(), c[0].text())); }}},
      {"join", {{"iterable"}, [](const Call& c) { return joined(c[0], c.input, {}); }}},
      {"lower", {{}, lower}},
      {"lstrip", {{"chars"}, strip<Ends::left>}},
      {"replace", {{"old", "new", "count"}, replace}},
      {"rsplit", {{"sep", "maxsplit"}, split_from_right}},
      {"rstrip", {{"chars"}, strip<Ends::right>}},
      {"split",
       {{"sep", "maxsplit"}, [](const Call& c) -> Value { return split(c.input.text(), c[0], c.count(1)); }}},
      {"startswith", {{"prefix"}, has_affix<false>}},
      {"strip", {{"chars"}, strip<Ends::both>}},
      {"title",
       {{},
        [](const Call& c) -> Value {
          return recased(c.input.text(), [](char32_t before) {
            const auto code = static_cast<int32_t>(before);
            return utf8proc_toupper(code) == utf8proc_tolower(code);
          });
        }}},
      {"upper", {{}, upper}},
  };
  return object.is(Kind::text) ? of_texts : object.is(Kind::dict) ? of_dicts : of_others;
}

// The tests that take no argument.
std::optional<bool> is_a(std::string_view name, const Value& value) {
  const bool has_items =
      value.is(Kind::text) || value.is_sequence() || value.is(Kind::dict) || !value.is_defined();
  if (name == "defined" || name == "undefined") return value.is_defined() == (name == "defined");
  if (name == "string") return value.is(Kind::text);
  if (name == "none") return value.is(Kind::none);
  if (name == "mapping") return value.is(Kind::dict);
  if (name == "sequence") return has_items;
  if (name == "iterable") return has_items || value.is(Kind::generator);
  if (name == "true" || name == "false") return value.is(Kind::boolean) && is_true(value) == (name == "true");
  if (name == "boolean") return value.is(Kind::boolean);
  if (name == "integer") return value.is(Kind::integer);
  if (name == "float") return value.is(Kind::real);
  if (name == "number") return value.is_number();
  if (name == "even" || name == "odd") return is_true(calculate("%", value, int64_t{2})) == (name == "odd");
  return std::nullopt;
}

}  // namespace

bool compare(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "==" || symbol == "!=") return equal(a, b) == (symbol == "==");
  if (symbol == "in") return contains(b, a);
  return (symbol[0] == '<' ? less(a, b) : less(b, a)) || (symbol.ends_with('=') && equal(a, b));
}

bool apply_test(std::string_view name, const Value& input, const Arguments& arguments) {
  static const std::unordered_map<std::string_view, std::string_view> kComparisons{
      {"==", "=="},         {"eq", "=="},      {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"<", "<"},
      {"lt", "<"},          {"lessthan", "<"}, {"<=", "<="},      {"le", "<="}, {">", ">"},   {"gt", ">"},
      {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},      {"in", "in"}};
  if (const std::optional<bool> result = arguments.positional.empty() ? is_a(name, input) : std::nullopt)
    return *result;
  if (arguments.positional.size() == 1) {
    const Value& other = arguments.positional[0];
    if (kComparisons.contains(name)) return compare(kComparisons.at(name), input, other);
    if (name == "divisibleby") return !is_true(calculate("%", input, other));
    if (name == "sameas") return input.kind() == other.kind() && equal(input, other);
  }
  fail("the test ", excerpt(name), " is not implemented with ", arguments.positional.size(), " arguments");
}

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments) {
  return invoke(filters(), "filter", name, input, arguments);
}

bool has_method(const Value& object, std::string_view name) { return methods_of(object).contains(name); }

Value call_method(const Value& object, std::string_view name, const Arguments& arguments) {
  return invoke(methods_of(object), "method", name, object, arguments);
}

}  // namespace ft::detail::jinja
