#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "flashtape/core/error.h"

namespace ft::detail {

using Json = nlohmann::json;

// Parses JSON from a file that anyone may have made: deep nesting and repeated keys are refused.
inline Json parse_json(std::string_view text) {
  constexpr int kMaxDepth = 16;
  std::vector<std::set<std::string>> keys;  // of each open object
  return Json::parse(text, [&](int depth, Json::parse_event_t event, Json& value) {
    require(depth <= kMaxDepth, "its JSON is nested more than ", kMaxDepth, " deep");
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key) {
      require(keys.back().insert(value.get<std::string>()).second, "its JSON repeats the key ", value);
    }
    return true;
  });
}

// A whole number in [0, most].
inline int64_t natural(const Json& value, int64_t most = INT64_MAX) {
  require(value.is_number_unsigned() && value.get<uint64_t>() <= static_cast<uint64_t>(most),
          "expected a whole number from 0 to ", most, ", got ", value.dump().substr(0, 40));
  return value.get<int64_t>();
}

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
    const std::string_view message = error.what();  // after a code in brackets
    fail(context, ": in its JSON, ", message.substr(message.find("] ") + 2, 200));
  }
}

}  // namespace ft::detail
