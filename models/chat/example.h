#pragma once

#include <cstdint>
#include <vector>

namespace ft {

// Tokens that a model reads as one sequence. The loss counts the prediction of those that are scored. The
// first one has nothing before it, so it never counts.
struct TokenExample {
  std::vector<int32_t> ids;
  std::vector<bool> is_scored;

  void append(int32_t id, bool scored) {
    is_scored.push_back(scored && !ids.empty());
    ids.push_back(id);
  }

  // The tokens that the model must read: all before the last scored one.
  int64_t length() const {
    auto last = static_cast<int64_t>(is_scored.size()) - 1;
    while (last > 0 && !is_scored[last]) --last;
    return last > 0 ? last : 0;
  }
  // What the model should predict after the token at this position, or -1 if that does not count.
  int32_t target(int64_t position) const { return is_scored[position + 1] ? ids[position + 1] : -1; }
};

}  // namespace ft
