// TokenExample, a sequence of tokens with a loss mask, such as an encoded chat.
#pragma once

#include <cstdint>
#include <vector>

namespace ft {

// A token is "scored" if the loss counts its prediction. The first token has nothing before it, so it is
// never scored.
struct TokenExample {
  std::vector<int32_t> ids;
  std::vector<bool> is_scored;

  void append(int32_t id, bool scored) {
    is_scored.push_back(scored && !ids.empty());
    ids.push_back(id);
  }

  // The number of input tokens, which are all those before the last scored token.
  int64_t length() const {
    auto last = static_cast<int64_t>(is_scored.size()) - 1;
    while (last > 0 && !is_scored[last]) --last;
    return last > 0 ? last : 0;
  }
  // The token that follows `position`, or -1 if that token is not scored.
  int32_t target(int64_t position) const { return is_scored[position + 1] ? ids[position + 1] : -1; }
};

}  // namespace ft
