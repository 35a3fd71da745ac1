// Conversation, a multi-turn chat with a language model that keeps its KV cache between turns.
#pragma once

#include <memory>

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/generate.h"

namespace ft {

struct ConversationOptions {
  std::optional<std::string> system{};  // replaces the format's default system message
  int context = 8192;                   // the maximum tokens to keep; the model's context also limits it
  std::string variables{};              // for the template, as in ChatFormat, such as {"tools": [...]}
};

// Each turn renders all of the messages in the chat format, as transformers would, but the model processes
// only the tokens that are not yet in its KV cache.
class Conversation {
 public:
  struct Reply {
    std::string text;                          // without special tokens
    std::vector<int32_t> ids;                  // without the token that ended the turn
    bool is_cut_short = false;                 // whether it reached the token limit or the end of the context
    int prompt_tokens = 0, cached_tokens = 0;  // the prompt's length, and how much of it was cached
    int forgotten_turns = 0;  // how many of the oldest turns were dropped to make room for this one
  };

  Conversation(std::shared_ptr<const LanguageModel> model, Tokenizer tokenizer, ChatFormat format,
               const ConversationOptions& options = {});

  // Adds the user's message and generates the model's reply. If it throws, neither is added. The reply ends
  // at one of the format's end tokens, or as `sampling` says. `on_text` receives the reply's text as it is
  // generated.
  Reply say(const std::string& text, SamplingOptions sampling,
            const std::function<void(const std::string&)>& on_text = {});
  // The same for a message of any role, such as a tool's result.
  Reply reply_to(const Message& message, SamplingOptions sampling,
                 const std::function<void(const std::string&)>& on_text = {});
  // Forgets all but the system message.
  void clear() { messages_.resize(first_turn_); }
  const std::vector<Message>& messages() const { return messages_; }

 private:
  std::vector<int32_t> prompt_that_fits(std::vector<Message>& messages, int reply_tokens, Reply& reply) const;

  std::shared_ptr<const LanguageModel> model_;
  Tokenizer tokenizer_;
  ChatFormat format_;
  std::string variables_;
  std::vector<int32_t> end_tokens_;
  int first_turn_;  // the index of the user's first message
  std::vector<Message> messages_;
  int context_;
  Generator generator_;
};

}  // namespace ft
