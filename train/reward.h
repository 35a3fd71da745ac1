// Rewards, which score a model's answers. `generate --data` reports them, and GRPO learns from them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ft {

// What a model has replied to one row of the data.
struct Answer {
  std::string text{};                      // without special tokens
  std::vector<int32_t> ids{};              // without the token that ended it
  bool is_cut_short = false;               // whether it reached the limit on tokens
  std::optional<std::string> reference{};  // the row's own last reply, which the model has not seen
  std::string row = "{}";                  // all of the row's fields, as JSON

  // Whether the text is the reference, but for white space at their ends.
  bool matches_reference() const;
};

// Higher is better, and any finite number will do.
using Reward = std::function<double(const Answer& answer)>;

constexpr double kDefaultRewardTimeout = 60;

// Returns the reward that --reward names. The first three give 1 or 0:
//   exact            for an answer that matches its reference
//   json             for one that is a JSON object or array
//   regex:PATTERN    for one in which this PCRE2 pattern matches anywhere
//   command:PROGRAM  asks a program, which may have arguments, and which has `timeout` seconds for each
//   answer
// The program starts with the first answer, and ends with the last copy of the reward. docs/preferences.md
// says what it reads and writes.
Reward make_reward(const std::string& name, double timeout = kDefaultRewardTimeout);

namespace detail {
// reward_program.cpp
Reward program_reward(const std::string& command, double timeout);
// Returns a reward's name with any files in its command named so that it works from any folder.
std::string with_absolute_files(const std::string& reward);
}  // namespace detail

}  // namespace ft
