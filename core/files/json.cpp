#include "flashtape/core/files/json.h"

#include <charconv>
#include <cmath>

namespace ft::detail {
namespace {

constexpr std::string_view kFileScheme = "file://";

// Builds a value while it checks it. The library's own hook for such checks takes quadratic time.
template <class Value>
class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(size_t most_depth) : most_depth_(most_depth) {}

  bool start_object(size_t /*size*/) override { return open(Value::value_t::object); }
  bool start_array(size_t /*size*/) override { return open(Value::value_t::array); }
  bool end_object() override { return open_.pop_back(), true; }
  bool end_array() override { return open_.pop_back(), true; }
  bool key(std::string& name) override {
    auto& fields = open_.back()->template get_ref<typename Value::object_t&>();
    if constexpr (std::is_same_v<Value, OrderedJson>) {
      require(fields.size() < kMostOrderedFields, "its JSON has an object with over ", kMostOrderedFields,
              " fields");
      if (fields.empty()) fields.reserve(4);  // Growing copies the values.
    }
    const auto [place, is_new] = fields.emplace(name, nullptr);
    if (!is_new) fail("its JSON repeats the key ", excerpt(name));
    next_ = &place->second;
    return true;
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    if (const auto* of_syntax = dynamic_cast<const Json::parse_error*>(&error)) throw *of_syntax;
    fail("its JSON has a number that is too large");
  }

  Value result;

 private:
  bool add(Value value) {
    if (!open_.empty() && open_.back()->is_array()) next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    return true;
  }
  bool open(typename Value::value_t type) {
    require(open_.size() < most_depth_, "its JSON is nested more than ", most_depth_, " deep");
    add(type);
    open_.push_back(next_);
    return true;
  }

  size_t most_depth_;
  std::vector<Value*> open_;
  Value* next_ = &result;
};

template <class Value>
Value parse(std::string_view text, int most_depth) {
  Builder<Value> builder(most_depth);
  Json::sax_parse(text, static_cast<Json::json_sax_t*>(&builder));
  return std::move(builder.result);
}

}  // namespace

Json parse_json(std::string_view text, int most_depth) { return parse<Json>(text, most_depth); }
OrderedJson parse_ordered(std::string_view text) { return parse<OrderedJson>(text, kMostOrderedDepth); }

std::string to_ordered_text(const OrderedJson& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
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
  if (parse_json(to_text(Json(path))) == path) return path;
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
