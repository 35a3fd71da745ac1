#include "flashtape/models/chat/chat_format.h"

#include <algorithm>
#include <ctime>
#include <iomanip>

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
          .forgets_thinking = forgets_thinking,
          .role_tokens = {"<|im_start|>"}};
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
          .default_system = date.empty() ? std::nullopt : std::optional(""),
          .role_tokens = {"<|start_header_id|>", "<|end_header_id|>"}};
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
            .trims_content = true,
            .role_tokens = {"<start_of_turn>"}},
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
  if (std::optional<ChatFormat> labelled = labelled_format(jinja)) return labelled;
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

ChatFormat ChatFormat::plain(const Tokenizer& tokenizer, int32_t end_token) {
  const std::optional<int32_t> start = tokenizer.start_token();
  return plain(start ? tokenizer.piece(*start) : "", tokenizer.piece(end_token));
}

ChatFormat ChatFormat::plain(const std::string& start_token, const std::string& end_token) {
  return {.name = "plain",
          .start_token = start_token,
          .end_of_turn = end_token,
          .system = std::nullopt,
          .user = {},
          .assistant = {"", end_token}};
}

}  // namespace ft
