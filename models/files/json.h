#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "flashtape/core/error.h"

namespace ft::detail {

using Json = nlohmann::json;

// Parses JSON from a file that anyone may have made: deep nesting and repeated keys are refused.
Json parse_json(std::string_view text, int most_depth = 32);

// The member `key` of an object, or null if it has none.
const Json& member(const Json& object, const char* key);
// The start of a value, for a message.
std::string excerpt(const Json& value);

// A whole number in [0, most].
int64_t natural(const Json& value, int64_t most = INT64_MAX);

// Returns read(), and turns what it throws into an error that starts with `context`.
template <class Read>
auto explaining(const std::string& context, const Read& read) {
  try {
    return read();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail(context, ": ", error.what());
  } catch (const Json::exception& error) {
    std::string message = error.what();  // after a code in brackets
    if (const size_t at = message.find("line 1, "); at != std::string::npos)
      message.erase(at, 8);  // often the only one
    fail(context, ": in its JSON, ", message.substr(message.find("] ") + 2, 200));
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
