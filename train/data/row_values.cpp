#include "flashtape/train/data/row_values.h"

#include <algorithm>

#include "flashtape/models/chat/chat_template.h"
#include "flashtape/train/data/data_source.h"

namespace ft::detail {
namespace {

// A string, or a list of parts that are all text.
std::string content_of(const Row& value) {
  if (!value.is_array()) return value.is_null() ? "" : as_text(value);
  std::string text;
  for (const Row& part : value) {
    if (field_of(part, "type") != "text" || !field_of(part, "text").is_string())
      fail("its content has the part ", shown(part), ", which is not text");
    text += part["text"].get_ref<const std::string&>();
  }
  return text;
}

std::string role_named(const Row& written) {
  static const std::vector<std::vector<std::string>> kRoles{
      {"user", "human"},
      {"assistant", "gpt", "model", "bot", "chatgpt", "function_call"},
      {"system", "developer"},
      {"tool", "function", "observation", "ipython"}};
  require(!written.is_null(), "it has no 'role'");
  const std::string name = as_text(written);
  for (const std::vector<std::string>& names : kRoles) {
    if (std::ranges::any_of(names, [&](const std::string& one) { return is_spelled_as(name, one); }))
      return names[0];
  }
  fail("its role is ", shown(written), "; expected system, user, assistant or tool");
}

}  // namespace

bool is_spelled_as(std::string_view written, std::string_view name) {
  const auto plain = [](char c) {
    return c == ' ' || c == '-' ? '_' : 'A' <= c && c <= 'Z' ? static_cast<char>(c + 32) : c;
  };
  return std::ranges::equal(written, name, {}, plain, plain);
}

bool is_empty(const Row& value) {
  return value.empty() || (value.is_string() && value.get_ref<const std::string&>().empty());
}

const Row& field_of(const Row& object, const char* key) {
  static const Row kNone;
  const auto found = object.find(key);
  return found == object.end() ? kNone : *found;
}

std::string shown(const Row& value) {
  return excerpt(parse_json(to_ordered_text(value), kMostOrderedDepth + 1));
}

Row parsed(const Row& value) {
  return value.is_string() ? parse_cell(value.get_ref<const std::string&>()) : value;
}

std::string as_text(const Row& value) {
  if (value.is_string()) return value.get<std::string>();
  jinja::Text text;
  print_json(value_of(value), {}, text);
  return jinja::utf8_of(text);
}

bool as_flag(const Row& value, const std::string& name) {
  const std::string text = as_text(value);
  for (const char* word : {"true", "1", "1.0", "false", "0", "0.0"}) {
    if (is_spelled_as(text, word)) return word[0] == 't' || word[0] == '1';
  }
  fail("its '", name, "' is ", shown(value), "; expected true or false, or 1 or 0");
}

Row as_functions(const Row& value) {
  Row all = Row::array();
  for (const Row& function : value.is_array() ? value : Row::array({value}))
    all.push_back({{"type", "function"}, {"function", parsed(function)}});
  return all;
}

Row parsed_list(const Row& value) {
  Row list = parsed(value);
  if (!list.is_array()) fail("expected a list, got ", shown(list));
  for (Row& item : list) {
    if (item.is_string()) item = parsed(item);
  }
  return list;
}

Message message_of(const Row& json, DataRules rules) {
  if (!json.is_object()) fail("expected an object with 'role' and 'content', got ", shown(json));
  const bool is_share_gpt = !is_empty(field_of(json, "from")), is_current = rules == DataRules::current;
  const Row &role = field_of(json, is_share_gpt ? "from" : "role"),
            &content = field_of(json, is_share_gpt ? "value" : "content");
  Message message{role_named(role), content_of(content)};
  Row others;
  for (const auto& field : json.get_ref<const Row::object_t&>()) {
    const std::string& name = field.first;
    const Row& value = field.second;
    if (value.is_null() || name == "role" || name == "content" || name == "from" || name == "value") continue;
    if (!is_current && name != "weight" && name != "reasoning_content") continue;
    if (name == "weight" || name == "loss" || name == "train" || name == "training") {
      message.is_scored = as_flag(value, name) && message.is_scored;
    } else if (name == "reasoning_content" || name == "thinking" || name == "reasoning") {
      if (message.reasoning.empty() || name == "reasoning_content") message.reasoning = as_text(value);
    } else if (name == "tool_calls" || name == "function_call") {
      if (!is_empty(value))
        others["tool_calls"] = explaining("its '" + name + "'", [&] {
          return name == "tool_calls" ? parsed_list(value) : as_functions(parsed(value));
        });
    } else {
      others[name] = value;
    }
  }
  if (role == "function_call")
    others["tool_calls"] = as_functions(parse_cell(std::exchange(message.content, "")));
  require(!content.is_null() || others.contains("tool_calls"), "it has no '",
          is_share_gpt ? "value" : "content", "'");
  if (content.is_null()) others["content"] = nullptr;
  if (!others.is_null()) message.fields = to_ordered_text(others);
  return message;
}

bool is_padded_with_nulls(const Row& list) {
  return list.is_array() && std::ranges::any_of(list, [](const Row& message) {
           return message.contains("tool_calls") && message["tool_calls"].is_null();
         });
}

Row without_nulls(const Row& value) {
  if (!value.is_structured()) return value;
  Row kept(value.type());
  for (auto at = value.begin(); at != value.end(); ++at) {
    if (value.is_array()) kept.push_back(without_nulls(*at));
    if (value.is_object() && !at->is_null())
      kept.get_ref<Row::object_t&>().emplace_back(at.key(), without_nulls(*at));
  }
  return kept;
}

}  // namespace ft::detail
