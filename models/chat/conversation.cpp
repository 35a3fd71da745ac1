#include "flashtape/models/chat/conversation.h"

namespace ft {
namespace {

KvCache cache_for_one_text(const LanguageModel& model, int context) {
  KvCacheOptions options = model.cache_options();
  options.capacity = std::min(options.capacity, context);
  options.page_size = 64;
  return KvCache(options);
}

}  // namespace

Conversation::Conversation(std::shared_ptr<const LanguageModel> model, Tokenizer tokenizer, ChatFormat format,
                           const ConversationOptions& options)
    : model_(std::move(model)),
      tokenizer_(std::move(tokenizer)),
      format_(std::move(format)),
      variables_(options.variables),
      end_tokens_(format_.end_tokens(tokenizer_)),
      first_turn_(options.system ? 1 : 0),
      cache_(cache_for_one_text(*model_, options.context)) {
  if (options.system) messages_.push_back({"system", *options.system});
}

// Drops the oldest turns until the reply has room: all that it may need, or a quarter of the context.
std::vector<int32_t> Conversation::prompt_that_fits(std::vector<Message>& messages, int reply_tokens,
                                                    Reply& reply) const {
  const int context = cache_.options().capacity, room = std::max(1, std::min(reply_tokens, context / 4));
  std::vector<int32_t> prompt = format_.prompt(messages, tokenizer_, variables_);
  while (std::ssize(prompt) + room > context) {
    const auto second_turn =
        std::ranges::find(messages.begin() + first_turn_ + 1, messages.end(), "user", &Message::role);
    if (second_turn == messages.end()) break;
    messages.erase(messages.begin() + first_turn_, second_turn);
    ++reply.forgotten_turns;
    prompt = format_.prompt(messages, tokenizer_, variables_);
  }
  require(!prompt.empty(), "the chat template makes an empty prompt of the message");
  require(std::ssize(prompt) < context, "the message makes a prompt of ", prompt.size(),
          " tokens, which leaves no room for a reply in a context of ", context);
  return prompt;
}

// Leaves in the cache what it shares with the start of the prompt, and returns how many tokens that is. The
// last token is always read again, for its logits.
int Conversation::keep_common_start(const std::vector<int32_t>& prompt) {
  const auto common = std::ranges::mismatch(prompt, cached_ids_).in1 - prompt.begin();
  const auto kept = static_cast<int>(std::min<int64_t>({common, std::ssize(prompt) - 1, cache_.length(0)}));
  cache_.truncate(0, kept);
  cached_ids_.resize(kept);
  return kept;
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
  reply.cached_tokens = keep_common_start(prompt);

  StreamDecoder decoder(tokenizer_);
  // A tokenizer that puts a space before every text has taught the model to start its reply with one.
  bool drops_space = tokenizer_.adds_space();
  const auto add_text = [&](std::string piece) {
    if (std::exchange(drops_space, false) && piece.starts_with(' ')) piece.erase(0, 1);
    reply.text += piece;
    if (on_text) on_text(piece);
  };
  sampling.tokens = std::min(sampling.tokens, cache_.options().capacity - reply.prompt_tokens);
  sampling.vocab = tokenizer_.size();
  sampling.stop_tokens.insert(sampling.stop_tokens.end(), end_tokens_.begin(), end_tokens_.end());
  sampling.on_token = [&, given = sampling.on_token](int sequence, int32_t id) {
    if (given) given(sequence, id);
    if (!tokenizer_.is_special(id)) add_text(decoder.add(id));
  };
  reply.ids = generate(*model_, prompt, sampling, cache_);
  add_text(decoder.finish());
  reply.is_cut_short = std::ssize(reply.ids) == sampling.tokens;

  cached_ids_ = prompt;
  cached_ids_.insert(cached_ids_.end(), reply.ids.begin(), reply.ids.end());
  messages.push_back({"assistant", reply.text});
  messages_ = std::move(messages);
  return reply;
}

}  // namespace ft
