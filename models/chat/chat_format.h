// Chat formats, which turn a conversation into tokens. A model's own chat template is a Jinja program, which
// Flashtape does not run. Instead, it recognises the template as one of the formats that it knows.
#pragma once

#include "flashtape/models/chat/example.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {

struct Message {
  std::string role;  // "system", "user" or "assistant"
  std::string content;
  // These two apply to an assistant's reply in training data: whether the loss counts the reply, and the
  // reasoning that precedes it.
  bool is_scored = true;
  std::string reasoning{};
};

struct ChatFormat {
  // The text before and after a message's content.
  struct Markers {
    std::string before, after;
  };

  // names() lists the known formats, and named() returns one of them or throws.
  static std::vector<std::string> names();
  static ChatFormat named(std::string_view name);
  // Returns the format of a Jinja template, with the template's default system message, or none if the format
  // is unknown.
  static std::optional<ChatFormat> recognise(std::string_view jinja);
  // Returns a format for a base model: the prompt, the completion and `end_token`, with no markers between
  // them.
  static ChatFormat plain(const Tokenizer& tokenizer, int32_t end_token);
  static ChatFormat plain(const std::string& start_token, const std::string& end_token);

  // Returns a template for this format, which transformers and llama.cpp can run and recognise() can
  // identify.
  std::string jinja() const;

  // Returns the ids that prompt the model's next reply. The messages are an optional system message, and then
  // the user's and the assistant's in turn, ending with the user's. A special token's spelling within a
  // message is encoded as ordinary text.
  std::vector<int32_t> prompt(std::vector<Message> messages, const Tokenizer& tokenizer) const;
  // Encodes a whole chat for training. Only the replies are scored, each with its end-of-turn token.
  TokenExample example(std::vector<Message> messages, const Tokenizer& tokenizer) const;
  // Returns the id of `end_of_turn`. Throws if the tokenizer lacks that token or the start token.
  int32_t end_of_turn_id(const Tokenizer& tokenizer) const;

  std::string name;
  std::string start_token, end_of_turn;
  std::optional<Markers> system;  // if unset, a system message is prepended to the user's first message
  Markers user, assistant;
  std::string before_reply = assistant.before;  // the text that ends a prompt
  bool trims_content = false;                   // whether whitespace around a message's content is removed
  bool forgets_thinking = false;  // the model is not shown the <think> part of its earlier replies
  std::optional<std::string> default_system{};
  std::vector<std::string> role_tokens{};  // the markers' special tokens, besides start_token and end_of_turn
};

namespace detail {
// If ChatFormat::jinja() wrote this template, returns the format that its first line names.
std::optional<ChatFormat> labelled_format(std::string_view jinja);
}  // namespace detail

}  // namespace ft
