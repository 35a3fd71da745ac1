#include "flashtape/models/chat/chat_format.h"

#include <algorithm>
#include <ctime>
#include <iomanip>

#include "flashtape/core/files/utf8.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft {
namespace {

using namespace detail;
using Markers = ChatFormat::Markers;

ChatFormat chatml_format(const char* name, bool forgets_thinking) {
  const auto turn = [](const char* role) {
    return Markers{join("<|im_start|>", role, "\n"), "<|im_end|>\n"};
  };
  return {.name = name,
          .start_token = "",
          .end_of_turn = "<|im_end|>",
          .system = turn("system"),
          .user = turn("user"),
          .assistant = turn("assistant"),
          .forgets_thinking = forgets_thinking};
}

// From version 3.1 on, there is always a system message, and it starts with two dates.
ChatFormat llama3_format(const char* name, const std::string& date = "") {
  const auto turn = [](const char* role, const std::string& opening = "") {
    return Markers{join("<|start_header_id|>", role, "<|end_header_id|>\n\n", opening), "<|eot_id|>"};
  };
  const std::string dates =
      date.empty() ? "" : "Cutting Knowledge Date: December 2023\nToday Date: " + date + "\n\n";
  return {.name = name,
          .start_token = "<|begin_of_text|>",
          .end_of_turn = "<|eot_id|>",
          .system = turn("system", dates),
          .user = turn("user"),
          .assistant = turn("assistant"),
          .trims_content = true,
          .default_system = date.empty() ? std::nullopt : std::optional("")};
}

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return join(std::put_time(localtime_r(&now, &local), "%d %b %Y"));
}

// A template is of this format if it has all of `signs` and none of `other_signs`. The first match counts.
struct KnownFormat {
  ChatFormat format;
  std::vector<std::string_view> signs, other_signs;
};

std::vector<KnownFormat> known_formats() {
  return {{chatml_format("qwen3", true),
           {"<|im_start|>", "- if loop.index0 > ns.last_query_index %}", "enable_thinking"},
           {"bos_token", "vision", "trim"}},
          {chatml_format("chatml", false),
           {"<|im_start|>"},
           {"bos_token", "think>", "vision", "image", "trim", "system_message", "system_prompt", "im_sep",
            "functions>"}},
          {llama3_format("llama3.2", today()),
           {"<|start_header_id|>", "Cutting Knowledge Date", "strftime_now"},
           {"image"}},
          {llama3_format("llama3.1", "26 Jul 2024"),
           {"<|start_header_id|>", "Cutting Knowledge Date", "26 Jul 2024"},
           {"image"}},
          {llama3_format("llama3"), {"<|start_header_id|>", "bos_token", "trim"}, {"system"}},
          {{.name = "gemma",
            .start_token = "<bos>",
            .end_of_turn = "<end_of_turn>",
            .system = std::nullopt,
            .user = {"<start_of_turn>user\n", "<end_of_turn>\n"},
            .assistant = {"<start_of_turn>model\n", "<end_of_turn>\n"},
            .trims_content = true},
           {"<start_of_turn>", "bos_token", "trim"},
           {"developer"}},
          {{.name = "zephyr",
            .start_token = "",
            .end_of_turn = "</s>",
            .system = Markers{"<|system|>\n", "</s>\n"},
            .user = {"<|user|>\n", "</s>\n"},
            .assistant = {"<|assistant|>\n", "</s>\n"}},
           {"<|system|>", "<|user|>", "<|assistant|>", "eos_token"},
           {"bos_token", "<|end|>", "trim"}},
          {{.name = "mistral",
            .start_token = "<s>",
            .end_of_turn = "</s>",
            .system = std::nullopt,
            .user = {" [INST] ", " [/INST]"},
            .assistant = {" ", "</s>"},
            .before_reply = ""},
           {"' [INST] '", "' [/INST]'", "bos_token"},
           {"<<SYS>>"}},
          {{.name = "mistral-unspaced",
            .start_token = "<s>",
            .end_of_turn = "</s>",
            .system = std::nullopt,
            .user = {"[INST] ", " [/INST]"},
            .assistant = {"", "</s>"}},
           {"'[INST] '", "' [/INST]'", "{{ message['content'] + eos_token", "bos_token"},
           {"<<SYS>>"}}};
}

// Finds the default system message, if the template has it between its markers in a single string literal.
std::optional<std::string> find_default_system(std::string_view jinja, const Markers& system) {
  const std::string text = replace_all(jinja, "\\n", "\n");
  for (size_t at = text.find(system.before); at != std::string::npos; at = text.find(system.before, at)) {
    at += system.before.size();
    const std::string_view message = std::string_view(text).substr(at, text.find_first_of("<{}", at) - at);
    const bool closes_string = message.starts_with('\'') || message.starts_with('"');
    if (!closes_string && text.compare(at + message.size(), system.after.size(), system.after) == 0)
      return replace_all(replace_all(message, "\\'", "'"), "\\\"", "\"");
  }
  return std::nullopt;
}

// Without the white space at its ends, as Python defines that.
std::string trimmed(std::string_view text) {
  constexpr std::u32string_view kSpaces =
      U"\t\n\v\f\r\x1c\x1d\x1e\x1f \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000";
  size_t begin = text.size(), end = 0;
  for_each_character(text, [&](char32_t code, std::string_view bytes) {
    if (kSpaces.find(code) != std::u32string_view::npos || (0x2000 <= code && code <= 0x200A)) return;
    const auto at = static_cast<size_t>(bytes.data() - text.data());
    begin = std::min(begin, at);
    end = at + bytes.size();
  });
  return std::string(text.substr(begin, end - std::min(begin, end)));
}

std::string without_thinking(const std::string& reply) {
  constexpr std::string_view kEnd = "</think>";
  const size_t at = reply.rfind(kEnd);
  if (at == std::string::npos) return reply;
  return reply.substr(std::min(reply.find_first_not_of('\n', at + kEnd.size()), reply.size()));
}

void check_messages(const std::vector<Message>& messages) {
  const size_t first = !messages.empty() && messages[0].role == "system" ? 1 : 0;
  for (size_t i = first; i < messages.size(); ++i) {
    const char* expected = (i - first) % 2 == 0 ? "user" : "assistant";
    explaining(join("message ", i + 1), [&] { require_utf8(messages[i].content); });
    require(messages[i].role != "tool", "message ", i + 1, " is a tool's, and tool calls are not supported");
    require(messages[i].role == expected, "message ", i + 1, " has the role ", excerpt(messages[i].role),
            ", where the ", expected, "'s turn comes");
  }
  require((messages.size() - first) % 2 == 1, "a prompt must end with a message of the user's");
}

}  // namespace

std::vector<std::string> ChatFormat::names() {
  std::vector<std::string> names;
  for (const KnownFormat& known : known_formats()) names.push_back(known.format.name);
  std::ranges::sort(names);
  return names;
}

ChatFormat ChatFormat::named(std::string_view name) {
  for (const KnownFormat& known : known_formats()) {
    if (known.format.name == name) return known.format;
  }
  fail("unknown chat format '", name, "': expected one of ", to_text(Json(names())));
}

std::optional<ChatFormat> ChatFormat::recognise(std::string_view jinja) {
  const auto has = [&](std::string_view sign) { return jinja.find(sign) != std::string_view::npos; };
  for (KnownFormat& known : known_formats()) {
    if (!std::ranges::all_of(known.signs, has) || std::ranges::any_of(known.other_signs, has)) continue;
    ChatFormat& format = known.format;
    if (format.system && !format.default_system)
      format.default_system = find_default_system(jinja, *format.system);
    return format;
  }
  return std::nullopt;
}

int32_t ChatFormat::end_of_turn_id(const Tokenizer& tokenizer) const {
  const auto id_of = [&](const std::string& token) {
    const std::optional<int32_t> id = tokenizer.added_token(token);
    if (!id)
      fail("the chat format ", name, " needs the token ", token, ", which the model's tokenizer lacks");
    return *id;
  };
  if (!start_token.empty()) id_of(start_token);
  return id_of(end_of_turn);
}

std::vector<int32_t> ChatFormat::prompt(std::vector<Message> messages, const Tokenizer& tokenizer) const {
  check_messages(messages);
  if (default_system && messages[0].role != "system")
    messages.insert(messages.begin(), {"system", *default_system});
  std::vector<Tokenizer::Part> parts{{start_token, true}};
  std::string opening;  // of the user's next message
  for (const auto& [role, content] : messages) {
    if (role == "system" && !system) {
      opening = content + "\n\n";
      continue;
    }
    const Markers markers = role == "user" ? user : role == "assistant" ? assistant : system.value_or(user);
    const std::string kept = forgets_thinking && role == "assistant" ? without_thinking(content) : content;
    parts.push_back({markers.before, true});
    parts.push_back({std::exchange(opening, "") + (trims_content ? trimmed(kept) : kept), false});
    parts.push_back({markers.after, true});
  }
  parts.push_back({before_reply, true});
  return tokenizer.encode_parts(parts);
}

}  // namespace ft
