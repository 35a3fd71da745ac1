#include "flashtape/models/chat/conversation.h"

namespace ft {

Conversation::Conversation(std::shared_ptr<const LanguageModel> model, Tokenizer tokenizer, ChatFormat format,
                           const ConversationOptions& options)
    : model_(std::move(model)),
      tokenizer_(std::move(tokenizer)),
      format_(std::move(format)),
      variables_(options.variables),
      end_tokens_(format_.end_tokens(tokenizer_)),
      first_turn_(options.system ? 1 : 0),
      context_(std::min(model_->cache_options().capacity, options.context)),
      generator_(*model_, {.batch = 1, .keeps_last_text = true}) {
  if (options.system) messages_.push_back({"system", *options.system});
}

// Drops the oldest turns until the reply has room: all that it may need, or a quarter of the context.
std::vector<int32_t> Conversation::prompt_that_fits(std::vector<Message>& messages, int reply_tokens,
                                                    Reply& reply) const {
  const int room = std::max(1, std::min(reply_tokens, context_ / 4));
  std::vector<int32_t> prompt = format_.prompt(messages, tokenizer_, variables_);
  while (std::ssize(prompt) + room > context_) {
    const auto second_turn =
        std::ranges::find(messages.begin() + first_turn_ + 1, messages.end(), "user", &Message::role);
    if (second_turn == messages.end()) break;
    messages.erase(messages.begin() + first_turn_, second_turn);
    ++reply.forgotten_turns;
    prompt = format_.prompt(messages, tokenizer_, variables_);
  }
  require(!prompt.empty(), "the chat template makes an empty prompt of the message");
  require(std::ssize(prompt) < context_, "the message makes a prompt of ", prompt.size(),
          " tokens, which leaves no room for a reply in a context of ", context_);
  return prompt;
}

Conversation::Reply Conversation::say(const std::string& text, SamplingOptions sampling,
                                      const std::function<void(const std::string&)>& on_text) {
  return reply_to({"user", text}, std::move(sampling), on_text);
}

Conversation::Reply Conversation::reply_to(const Message& message, SamplingOptions sampling,
                                           const std::function<void(const std::string&)>& on_text) {
  Reply reply;
  std::vector<Message> messages = messages_;
  messages.push_back(message);
  const std::vector<int32_t> prompt = prompt_that_fits(messages, sampling.tokens, reply);
  reply.prompt_tokens = static_cast<int>(prompt.size());

  StreamDecoder decoder(tokenizer_);
  // A tokenizer that puts a space before every text has taught the model to start its reply with one.
  bool drops_space = tokenizer_.adds_space();
  const auto add_text = [&](std::string piece) {
    if (std::exchange(drops_space, false) && piece.starts_with(' ')) piece.erase(0, 1);
    reply.text += piece;
    if (on_text) on_text(piece);
  };
  sampling.tokens = std::min(sampling.tokens, context_ - reply.prompt_tokens);
  sampling.vocab = tokenizer_.size();
  sampling.stop_tokens.insert(sampling.stop_tokens.end(), end_tokens_.begin(), end_tokens_.end());
  sampling.on_token = [&, given = sampling.on_token](int sequence, int32_t id) {
    if (given) given(sequence, id);
    if (!tokenizer_.is_special(id)) add_text(decoder.add(id));
  };
  const int64_t request = generator_.add(prompt, sampling);
  std::vector<Generation> ended;
  try {
    while (ended.empty()) ended = generator_.step();
  } catch (...) {
    generator_.cancel(request);
    throw;
  }
  add_text(decoder.finish());
  reply.ids = std::move(ended[0].ids);
  reply.cached_tokens = ended[0].cached_tokens;
  reply.is_cut_short = ended[0].finish == Generation::Finish::length;

  messages.push_back({"assistant", reply.text});
  messages_ = std::move(messages);
  return reply;
}

}  // namespace ft
