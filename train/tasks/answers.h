// What `generate --data` and GRPO share: asking a model the prompts of rows, and scoring what it replies.
#pragma once

#include "flashtape/train/reward.h"
#include "flashtape/train/tasks/chat_examples.h"

namespace ft::detail {

class Examiner {
 public:
  // The reward is that of the settings, or else `own`, and there may be none.
  Examiner(const SavedLanguageModel& saved, const ChatFormat& format, const Settings& settings,
           const Reward& own);

  // Returns the options with the tokenizer's vocabulary, and with the tokens that end a reply.
  SamplingOptions for_replies(SamplingOptions options) const;
  Answer answer_to(const ChatRow& row, const Generation& generation) const;
  bool has_reward() const { return reward_ != nullptr; }
  // Its errors name the row.
  double reward_of(const ChatRow& row, const Answer& answer) const;

 private:
  Tokenizer tokenizer_;
  std::vector<int32_t> end_tokens_;
  Reward reward_;
};

}  // namespace ft::detail
