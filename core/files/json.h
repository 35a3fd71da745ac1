#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "flashtape/core/error.h"

namespace ft::detail {

using Json = nlohmann::json;

// Parses JSON from a file that anyone may have made: deep nesting and repeated keys are refused.
Json parse_json(std::string_view text, int most_depth = 32);

// Writes JSON, on one line unless `indented`. Bytes that are not UTF-8 become U+FFFD. Use this and parse_json
// instead of the library's own, whose templates take seconds to compile in each file that calls them.
std::string to_text(const Json& value, bool indented = false);

// The same for users' data, whose objects keep their fields in order. Finding a field takes linear time.
using OrderedJson = nlohmann::ordered_json;
constexpr int kMostOrderedDepth = 128;
constexpr size_t kMostOrderedFields = 4096;
OrderedJson parse_ordered(std::string_view text);
std::string to_ordered_text(const OrderedJson& value);

// An object that keeps its members in the given order, for files and lines that people read too.
struct JsonField {
  std::string key;
  Json value;
};
using JsonFields = std::vector<JsonField>;
std::string to_text(const JsonFields& fields, bool indented = false);

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// JSON holds only UTF-8, and a file's name may be any bytes. Such a name is stored as file:// and its
// percent-encoding. Any other text is stored as it is.
std::string storable_path(const std::string& path);
std::string path_from_stored(const std::string& stored);

// The member `key` of an object, or null if it has none.
const Json& member(const Json& object, const char* key);
// The start of a value, for a message.
std::string excerpt(const Json& value);

// A whole number in [0, most].
int64_t natural(const Json& value, int64_t most = INT64_MAX);

// Called in a catch block: throws the current error again, with `context` before its message.
[[noreturn]] void rethrow_with(const std::string& context);

// Returns read(), and turns what it throws into an error that starts with `context`.
template <class Read>
auto explaining(const std::string& context, const Read& read) {
  try {
    return read();
  } catch (...) {
    rethrow_with(context);
  }
}

// The member `key` as a bool, an int from 0, a double or a string; `fallback` if it is missing or null.
template <class T>
T get_or(const Json& object, const char* key, T fallback) {
  const Json& value = member(object, key);
  if (value.is_null()) return fallback;
  return explaining(key, [&]() -> T {
    if constexpr (std::is_same_v<T, int>) return static_cast<int>(natural(value, INT32_MAX));
    return value.get<T>();
  });
}

template <class T>
T get(const Json& object, const char* key) {
  require(!member(object, key).is_null(), "it has no '", key, "'");
  return get_or<T>(object, key, {});
}

}  // namespace ft::detail
