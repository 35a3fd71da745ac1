#include "flashtape/train/tasks/answers.h"

#include <cmath>

#include "flashtape/models/formats/model_chat_format.h"

namespace ft::detail {

Examiner::Examiner(const SavedLanguageModel& saved, const ChatFormat& format, const Settings& settings,
                   const Reward& own)
    : tokenizer_(tokenizer_for_chats(saved)),
      end_tokens_(saved.companions.end_tokens(tokenizer_)),
      reward_(settings.reward
                  ? make_reward(*settings.reward, settings.reward_timeout.value_or(kDefaultRewardTimeout))
                  : own) {
  for (const int32_t id : format.end_tokens(tokenizer_)) end_tokens_.push_back(id);
}

SamplingOptions Examiner::for_replies(SamplingOptions options) const {
  options.vocab = tokenizer_.size();
  options.stop_tokens = end_tokens_;
  return options;
}

Answer Examiner::answer_to(const ChatRow& row, const Generation& generation) const {
  std::vector<int32_t> shown = generation.ids;
  std::erase_if(shown, [&](int32_t id) { return tokenizer_.is_special(id); });
  std::string text = tokenizer_.decode(shown);
  // A tokenizer that puts a space before every text has taught the model to start its reply with one.
  if (tokenizer_.adds_space() && text.starts_with(' ')) text.erase(0, 1);
  return {text, generation.ids, generation.finish != Generation::Finish::stop, row.reference, row.json};
}

double Examiner::reward_of(const ChatRow& row, const Answer& answer) const {
  return explaining("cannot score the reply to " + row.place.to_string(), [&] {
    const double value = reward_(answer);
    require(std::abs(value) <= 1e30, "its reward is ", value, ", which is not finite or too large");
    return value;
  });
}

}  // namespace ft::detail
