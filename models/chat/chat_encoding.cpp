// From messages to ids. They are put together from parts, so that a user's text cannot pose as a special
// token.
#include <algorithm>

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/utf8.h"
#include "flashtape/models/chat/chat_format.h"

namespace ft {
namespace {

using namespace detail;
using Parts = std::vector<Tokenizer::Part>;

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

// A format that forgets earlier thoughts shows those of the last reply, even if there are none.
std::string with_thinking(const Message& reply) {
  std::string thoughts = reply.reasoning, answer = reply.content;
  if (const size_t end = answer.find("</think>"); thoughts.empty() && end != std::string::npos) {
    const size_t tag = answer.rfind("<think>", end), begin = tag == std::string::npos ? 0 : tag + 7;
    thoughts = answer.substr(begin, end - begin);
    answer = without_thinking(answer);
  }
  thoughts.erase(thoughts.find_last_not_of('\n') + 1);
  thoughts.erase(0, thoughts.find_first_not_of('\n'));
  answer.erase(0, answer.find_first_not_of('\n'));
  return "<think>\n" + thoughts + "\n</think>\n\n" + answer;
}

void check_turns(const std::vector<Message>& messages) {
  const size_t first = !messages.empty() && messages[0].role == "system" ? 1 : 0;
  for (size_t i = first; i < messages.size(); ++i) {
    const char* expected = (i - first) % 2 == 0 ? "user" : "assistant";
    explaining(join("message ", i + 1), [&] { require_utf8(messages[i].content); });
    require(messages[i].role != "tool", "message ", i + 1, " is a tool's, and tool calls are not supported");
    if (messages[i].role != expected)
      fail("message ", i + 1, " has the role ", excerpt(messages[i].role), ", where the ", expected,
           "'s turn comes");
  }
}

// The messages as the model sees them, each between the markers of its role.
std::vector<Message> as_shown(const ChatFormat& format, std::vector<Message> messages) {
  if (format.default_system && messages[0].role != "system")
    messages.insert(messages.begin(), {"system", *format.default_system});
  const bool moves_system = messages[0].role == "system" && !format.system;
  const std::string opening = moves_system ? messages[0].content + "\n\n" : "";
  if (moves_system) messages.erase(messages.begin());
  for (Message& message : messages) {
    if (format.forgets_thinking && message.role == "assistant")
      message.content =
          &message == &messages.back() ? with_thinking(message) : without_thinking(message.content);
    if (format.trims_content) message.content = trimmed(message.content);
  }
  messages[0].content.insert(0, opening);
  return messages;
}

void add_message(const ChatFormat& format, const Message& message, Parts& parts) {
  const ChatFormat::Markers markers = message.role == "user"        ? format.user
                                      : message.role == "assistant" ? format.assistant
                                                                    : format.system.value_or(format.user);
  parts.insert(parts.end(), {{markers.before, true}, {message.content, false}, {markers.after, true}});
}

}  // namespace

std::vector<int32_t> ChatFormat::prompt(std::vector<Message> messages, const Tokenizer& tokenizer) const {
  check_turns(messages);
  require(!messages.empty() && messages.back().role == "user",
          "a prompt must end with a message of the user's");
  Parts parts{{start_token, true}};
  for (const Message& message : as_shown(*this, std::move(messages))) add_message(*this, message, parts);
  parts.push_back({before_reply, true});
  return tokenizer.encode_parts(parts);
}

// No token reaches across the end of a turn, so the text from one scored reply's end to the next one's is
// encoded on its own. Its scored tokens are those from the first that the reply's prompt alone does not have.
TokenExample ChatFormat::example(std::vector<Message> messages, const Tokenizer& tokenizer) const {
  check_turns(messages);
  const auto is_scored = [](const Message& message) {
    return message.role == "assistant" && message.is_scored;
  };
  require(std::ranges::any_of(messages, is_scored), "it has no reply of the assistant's to learn from");
  TokenExample example;
  Parts parts{{start_token, true}};
  const auto append_parts = [&](size_t first_scored, const std::vector<int32_t>& ids) {
    const size_t repeated = example.ids.empty() ? 0 : 1;  // the token that ended the last turn
    for (size_t i = repeated; i < ids.size(); ++i) example.append(ids[i], i >= first_scored);
  };
  for (const Message& message : as_shown(*this, std::move(messages))) {
    if (!is_scored(message)) {
      add_message(*this, message, parts);
      continue;
    }
    parts.push_back({before_reply, true});
    const std::vector<int32_t> prompt = tokenizer.encode_parts(parts);
    parts.pop_back();
    parts.insert(parts.end(), {{assistant.before, true}, {message.content, false}, {end_of_turn, true}});
    const std::vector<int32_t> ids = tokenizer.encode_parts(parts);
    append_parts(std::ranges::mismatch(ids, prompt).in1 - ids.begin(), ids);
    parts = {{assistant.after, true}};
  }
  append_parts(SIZE_MAX, tokenizer.encode_parts(parts));
  return example;
}

}  // namespace ft
