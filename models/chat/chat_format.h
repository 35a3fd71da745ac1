// How a conversation is written as tokens. A model's own template is in Jinja, which Flashtape does not run:
// it recognises which of the known formats the template is.
#pragma once

#include "flashtape/models/chat/example.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {

struct Message {
  std::string role;  // "system", "user" or "assistant"
  std::string content;
  // For a reply that a model trains on: whether the loss counts it, and what the model thought before it.
  bool is_scored = true;
  std::string reasoning{};
};

struct ChatFormat {
  // What stands around a message's content.
  struct Markers {
    std::string before, after;
  };

  static std::vector<std::string> names();
  static ChatFormat named(std::string_view name);
  // With the template's default system message. A template of no known format gives nothing.
  static std::optional<ChatFormat> recognise(std::string_view jinja);
  // For a model that does not chat: a prompt, a completion and this token, with no markers between them.
  static ChatFormat plain(const Tokenizer& tokenizer, int32_t end_token);

  // A template of this format, which transformers and llama.cpp can run and recognise() knows.
  std::string jinja() const;

  // The ids after which the model writes its reply. The messages are an optional system message, and then the
  // user's and the assistant's in turn, ending with the user's. Special tokens in their content stay text.
  std::vector<int32_t> prompt(std::vector<Message> messages, const Tokenizer& tokenizer) const;
  // The ids of a whole chat to train on. Each reply is scored with its end-of-turn token, and nothing else
  // is.
  TokenExample example(std::vector<Message> messages, const Tokenizer& tokenizer) const;
  // The id of `end_of_turn`. Throws if the tokenizer lacks that token, or the start token.
  int32_t end_of_turn_id(const Tokenizer& tokenizer) const;

  std::string name;
  std::string start_token, end_of_turn;
  std::optional<Markers> system;  // without these, a system message opens the user's first one
  Markers user, assistant;
  std::string before_reply = assistant.before;
  bool trims_content = false;
  bool forgets_thinking = false;  // the model is not shown the <think> part of its earlier replies
  std::optional<std::string> default_system{};
  std::vector<std::string> role_tokens{};  // the special tokens in the markers, but for the two above
};

namespace detail {
// The format that ChatFormat::jinja() has named in the first line of this template, if it wrote that.
std::optional<ChatFormat> labelled_format(std::string_view jinja);
}  // namespace detail

}  // namespace ft
