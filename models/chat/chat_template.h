// Runs a chat template on messages, and finds out what it writes around them.
#pragma once

#include <mutex>

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/chat/jinja/render.h"

namespace ft::detail {

// Which part of a chat a rendered letter came from. A letter of the template's own, its markup, has the
// source 0.
struct Source {
  enum Part : uint8_t { content, fields, reasoning };
  static constexpr uint32_t kVariables = 1;

  static uint32_t of(size_t message, Part part) { return 2 + 3 * message + part; }
  static size_t message_of(uint32_t source) { return (source - 2) / 3; }
};

jinja::Value value_of(const OrderedJson& json, uint32_t source = 0);

class ChatTemplate {
 public:
  // What the template does with a tokenizer, as a few trial chats show.
  struct Markup {
    Tokenizer tokenizer;
    std::vector<std::pair<std::string, jinja::Value>> variables{};  // the special tokens
    // Added tokens that mark turns, although the tokenizer does not call them special.
    std::vector<int32_t> more_controls{};
    std::vector<int32_t> end_ids{};  // that end a reply
    std::vector<jinja::Text> ends{}, controls{};
    bool renders_tool_calls = false;
  };

  // Throws if the template is not valid.
  ChatTemplate(std::string source, std::map<std::string, std::string> special_tokens);

  // It is kept for the tokenizer that was last asked about.
  std::shared_ptr<const Markup> markup(const Tokenizer& tokenizer) const;

  const std::string text, name;
  const jinja::Syntax syntax;

 private:
  std::map<std::string, std::string> special_tokens_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Markup> markup_;
};

// A chat as a template's variables.
class TemplateInput {
 public:
  TemplateInput(const ChatTemplate& chat_template, const ChatTemplate::Markup& markup,
                const std::vector<Message>& messages, const std::string& variables = "",
                bool fixes_date = true);

  jinja::Text render(bool prompts_reply);
  // The prompt for a reply to the messages [begin, end), after any system message that opens the chat.
  jinja::Text render_prompt(size_t begin, size_t end);
  bool calls_tool(size_t message) const;

 private:
  jinja::Text run(jinja::List messages, bool prompts_reply);

  const jinja::Syntax& syntax_;
  jinja::List messages_;
  jinja::Inputs inputs_;
  bool opens_with_system_;
};

// Trial chats. `roles` has a letter for each message: s, u, a, c for a reply that calls a tool, or t for a
// tool's result. trial_markup() returns the markup before, between and after the messages' texts, or nothing
// if the template refuses the chat.
std::vector<std::string> trial_markup(const ChatTemplate& chat_template, const ChatTemplate::Markup& markup,
                                      std::string_view roles, bool prompts_reply);
// Whether the first format writes what the second does, wherever that says what to write.
bool writes_the_same(const ChatFormat& own, const ChatFormat& other, const Tokenizer& tokenizer);

// named_formats.cpp. The name that a template of Flashtape's has, or "own".
std::string name_of_template(std::string_view text);

}  // namespace ft::detail
