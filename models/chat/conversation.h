#pragma once

#include <memory>

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/generate.h"

namespace ft {

struct ConversationOptions {
  std::optional<std::string> system{};  // instead of the format's default
  int context = 8192;                   // the most tokens that it remembers, if the model's context is longer
};

// A conversation with a model. Each turn writes all of the messages in the chat format, as transformers
// would, and the model reads only the tokens that its KV cache does not have yet.
class Conversation {
 public:
  struct Reply {
    std::string text;           // without special tokens
    std::vector<int32_t> ids;   // without the token that ended the turn
    bool is_cut_short = false;  // by the limit on tokens, or by the end of the context
    int prompt_tokens = 0, cached_tokens = 0;
    int forgotten_turns = 0;  // the oldest ones, which made room for this one
  };

  Conversation(std::shared_ptr<const LanguageModel> model, Tokenizer tokenizer, ChatFormat format,
               const ConversationOptions& options = {});

  // Adds the user's message and the model's reply; or throws, and adds neither. The reply ends at the
  // format's end-of-turn token, or as `sampling` says. `on_text` gets it piece by piece.
  Reply say(const std::string& text, SamplingOptions sampling,
            const std::function<void(const std::string&)>& on_text = {});
  // Forgets all but the system message.
  void clear() { messages_.resize(first_turn_); }
  const std::vector<Message>& messages() const { return messages_; }

 private:
  std::vector<int32_t> prompt_that_fits(std::vector<Message>& messages, int reply_tokens, Reply& reply) const;
  int keep_common_start(const std::vector<int32_t>& prompt);

  std::shared_ptr<const LanguageModel> model_;
  Tokenizer tokenizer_;
  ChatFormat format_;
  int32_t end_of_turn_;
  int first_turn_;  // the index of the user's first message
  std::vector<Message> messages_;
  KvCache cache_;
  // The tokens that the cache is known to start with. It may lack the last one, and after an error it may
  // hold further ones.
  std::vector<int32_t> cached_ids_;
};

}  // namespace ft
