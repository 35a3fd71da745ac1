#include "flashtape/train/data/chat_file.h"

#include "flashtape/train/data/data_files.h"
#include "flashtape/train/data/text_source.h"

namespace ft {
namespace {

using namespace detail;

// Tables that are saved as JSON fill absent fields with null, or with an empty list or string.
bool has_value(const Json& object, const char* key) {
  const Json& value = member(object, key);
  return !value.empty() && !(value.is_string() && value.get_ref<const std::string&>().empty());
}

std::string string_at(const Json& object, const char* key) {
  const Json& value = member(object, key);
  require(!value.is_null(), "it has no '", key, "'");
  if (!value.is_string()) fail("its '", key, "' is ", excerpt(value), ", not a string");
  return value.get<std::string>();
}

// A string, or a list of parts that are all text.
std::string content_at(const Json& message, const char* key) {
  if (!member(message, key).is_array()) return string_at(message, key);
  std::string text;
  for (const Json& part : member(message, key)) {
    if (member(part, "type") != "text")
      fail("its '", key, "' has the part ", excerpt(part), ", which is not text");
    text += string_at(part, "text");
  }
  return text;
}

std::string role_named(const std::string& name) {
  if (name == "user" || name == "human") return "user";
  if (name == "assistant" || name == "gpt" || name == "model") return "assistant";
  if (name == "system" || name == "developer") return "system";
  require(name != "tool" && name != "function" && name != "function_call" && name != "observation",
          "it is a tool's, and tool calls are not supported");
  fail("its role is ", excerpt(name), "; expected system, user or assistant");
}

Message message_of(const Json& json) {
  if (!json.is_object()) fail("expected an object with 'role' and 'content', got ", excerpt(json));
  require(!has_value(json, "tool_calls") && !has_value(json, "function_call"),
          "tool calls are not supported");
  const Json& weight = member(json, "weight");
  const bool is_scored = weight.is_null() || weight == 1 || weight == true;
  if (!is_scored && weight != 0 && weight != false)
    fail("its weight is ", excerpt(weight), "; expected 0 or 1");
  const bool is_share_gpt = has_value(json, "from");
  return {.role = role_named(string_at(json, is_share_gpt ? "from" : "role")),
          .content = content_at(json, is_share_gpt ? "value" : "content"),
          .is_scored = is_scored,
          .reasoning = get_or<std::string>(json, "reasoning_content", "")};
}

// Adds the messages of a list; or for a string, one message with this role.
void add_messages(const Json& row, const char* key, const char* role_of_a_string,
                  std::vector<Message>& messages) {
  const Json& list = member(row, key);
  if (role_of_a_string != nullptr && !list.is_array())
    return messages.push_back({role_of_a_string, string_at(row, key)});
  if (!list.is_array()) fail("its '", key, "' is ", excerpt(list), ", not a list of messages");
  for (int number = 1; const Json& message : list)
    messages.push_back(
        explaining(join("message ", number++, " of '", key, "'"), [&] { return message_of(message); }));
}

// The field that shows which kind of chat a row is, or null if it is none.
const char* chat_field_of(const Json& row) {
  for (const char* key : {"messages", "conversations", "completion", "instruction"}) {
    if (!member(row, key).is_null()) return key;
  }
  return nullptr;
}

Chat chat_of(const Json& row) {
  const char* field = row.is_object() ? chat_field_of(row) : nullptr;
  if (field == nullptr) fail("expected a chat, which has ", kChatFields, "; got ", excerpt(row));
  require(!has_value(row, "tools"), "it has 'tools', and tool calls are not supported");
  require(!has_value(row, "history"), "its 'history' is not read; write the whole chat as 'messages'");
  Chat chat;
  std::vector<Message>& messages = chat.messages;
  if (field == std::string_view("completion")) {
    add_messages(row, "prompt", "user", messages);
    for (Message& message : messages) message.is_scored = false;
    add_messages(row, "completion", "assistant", messages);
    chat.is_pair_of_texts = row["prompt"].is_string() && row["completion"].is_string();
  } else if (field == std::string_view("instruction")) {
    std::string request = string_at(row, "instruction");
    for (const char* key : {"context", "input"})
      request += has_value(row, key) ? "\n\n" + string_at(row, key) : "";
    const char* reply = row.contains("response") && !row.contains("output") ? "response" : "output";
    messages = {{"user", request}, {"assistant", string_at(row, reply)}};
  } else {
    add_messages(row, field, nullptr, messages);
  }
  if (has_value(row, "system") && !messages.empty() && messages[0].role != "system") {
    messages.insert(messages.begin(), {"system", string_at(row, "system")});
    chat.is_pair_of_texts = false;
  }
  return chat;
}

}  // namespace

void read_chats(const Path& file, const TextOptions& options,
                const std::function<void(const Chat&, const RowPlace&)>& on_chat) {
  TextSource(file, options).read_json([&](const Json& row, const RowPlace& place) {
    explaining("cannot use " + place.to_string(), [&] { on_chat(chat_of(row), place); });
    return true;
  });
}

RowKind detail::kind_of_first_row(const Path& file, const TextOptions& options) {
  std::error_code ignored;
  RowKind kind = RowKind::other;
  if (!std::filesystem::is_regular_file(file, ignored) || is_token_file(file)) return kind;
  TextSource source(file, options);
  if (!starts_like_json(source.start())) return kind;
  source.read_json([&](const Json& row, const RowPlace&) {
    if (row.is_object() && chat_field_of(row) != nullptr)
      kind = row.contains("text") ? RowKind::either : RowKind::chat;
    return false;
  });
  return kind;
}

bool detail::first_row_is_pair_of_texts(const Path& file, const TextOptions& options) {
  bool is_pair = false;
  TextSource(file, options).read_json([&](const Json& row, const RowPlace& place) {
    is_pair = explaining("cannot use " + place.to_string(), [&] { return chat_of(row).is_pair_of_texts; });
    return false;
  });
  return is_pair;
}

}  // namespace ft
