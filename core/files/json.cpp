#include "flashtape/core/files/json.h"

#include <charconv>
#include <cmath>
#include <unordered_set>

namespace ft::detail {
namespace {

constexpr std::string_view kFileScheme = "file://";

// A first pass that builds nothing. The library's own hook for such checks takes quadratic time.
class Checker final : public Json::json_sax_t {
 public:
  explicit Checker(int most_depth) : most_depth_(most_depth) {}

  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second) fail("its JSON repeats the key ", excerpt(name));
    return true;
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  // The second pass throws it.
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }

 private:
  bool open() {
    require(std::ssize(keys_) < most_depth_, "its JSON is nested more than ", most_depth_, " deep");
    keys_.emplace_back();
    return true;
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  int most_depth_;
  std::vector<std::unordered_set<std::string>> keys_;  // of each open object
};

}  // namespace

Json parse_json(std::string_view text, int most_depth) {
  Checker checker(most_depth);
  Json::sax_parse(text, &checker);
  return Json::parse(text);
}

std::string to_text(const Json& value, bool indented) {
  return value.dump(indented ? 2 : -1, ' ', false, Json::error_handler_t::replace);
}

std::string to_text(const JsonFields& fields, bool indented) {
  std::string text = "{";
  for (const auto& [key, value] : fields) {
    if (text.size() > 1) text += ',';
    text += (indented ? "\n  " : "") + to_text(Json(key)) + (indented ? ": " : ":") + to_text(value);
  }
  return text + (indented ? "\n}" : "}");
}

std::string storable_path(const std::string& path) {
  if (Json::parse(to_text(Json(path))) == path) return path;
  std::string stored(kFileScheme);
  for (const unsigned char byte : path)
    stored += byte == '%' || byte >= 0x80 ? join('%', std::hex, int{byte})
                                          : std::string(1, static_cast<char>(byte));
  return stored;
}

std::string path_from_stored(const std::string& stored) {
  if (!stored.starts_with(kFileScheme)) return stored;
  std::string path;
  for (size_t at = kFileScheme.size(); at < stored.size(); ++at) {
    auto byte = static_cast<unsigned char>(stored[at]);
    if (byte == '%' && at + 2 < stored.size())
      at = std::from_chars(&stored[at + 1], &stored[at + 3], byte, 16).ptr - &stored[1];
    path += static_cast<char>(byte);
  }
  return path;
}

void rethrow_with(const std::string& context) {
  try {
    throw;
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

const Json& member(const Json& object, const char* key) {
  static const Json none;
  if (!object.is_object()) fail("expected a JSON object with '", key, "', got ", excerpt(object));
  const auto found = object.find(key);
  return found == object.end() ? none : *found;
}

std::string excerpt(const Json& value) {
  constexpr size_t kMost = 60;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kMost ? text : text.substr(0, kMost) + "...";
}

int64_t natural(const Json& value, int64_t most) {
  if (const double x = value.is_number_float() ? value.get<double>() : -1;
      0 <= x && x < 1e15 && x == std::floor(x))
    return natural(static_cast<uint64_t>(x), most);  // as 1e4
  if (!value.is_number_integer() || value < 0 || value.get<uint64_t>() > static_cast<uint64_t>(most))
    fail("expected a whole number from 0 to ", most, ", got ", excerpt(value));
  return value.get<int64_t>();
}

}  // namespace ft::detail
