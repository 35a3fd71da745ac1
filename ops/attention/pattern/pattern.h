// Pattern, which says which keys each query sees, as a few intervals of keys for each query. Attention skips
// the tiles that a pattern hides, and nothing of size Tq x Tk exists.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "flashtape/core/tensor.h"

namespace ft {

namespace detail {
struct PatternState;
}

// The keys j with begin <= j < end.
struct Interval {
  int32_t begin = 0, end = 0;

  bool operator==(const Interval&) const = default;
};

// A sliding window: query i sees the keys from `left` before to `right` after position i + Tk - Tq. A side of
// -1 is unbounded.
struct Window {
  int64_t left = -1;
  int64_t right = -1;

  bool operator==(const Window&) const = default;
};

// A pattern's tiles of Pattern::kTile queries and keys. Attention skips the hidden ones, computes the whole
// ones as it would with no pattern, and masks the partial ones.
struct TileCounts {
  int64_t hidden = 0, whole = 0, partial = 0;
};

// Build a pattern once, and give it to every layer. It serves any device: the first call on a device copies
// its tiles there. Copies of a Pattern share their contents, as tensors do.
// A pattern can have at most 2^26 intervals, where neighbouring queries that see the same keys count once,
// and at most 2^18 different partial tiles.
class Pattern {
 public:
  static constexpr int kTile = 128;

  Pattern() = default;  // undefined: it stands for "no pattern"

  // keys_of(i) returns the intervals of query i. They may overlap and be in any order. Empty ones are
  // ignored.
  static Pattern from_intervals(int64_t queries, int64_t keys,
                                const std::function<std::vector<Interval>(int query)>& keys_of);
  // The same from an i32 tensor [Tq, N, 2], or [B, Tq, N, 2] with a pattern for each sequence.
  static Pattern from_intervals(const Tensor& intervals, int64_t keys);
  // `chosen` is a boolean tensor [rows, columns], or [B, rows, columns]. Each of its elements stands for
  // `size` queries and `size` keys.
  static Pattern from_blocks(const Tensor& chosen, int64_t size);
  // Calls sees(i, j) for every query i and key j, so its time is quadratic, although its memory is not.
  template <class Predicate>
  static Pattern from_predicate(int64_t queries, int64_t keys, const Predicate& sees);

  // The named patterns are for self-attention. In this one, a token sees itself and all earlier tokens.
  static Pattern causal(int64_t length) { return prefix(length, 0); }
  // Every token sees the first `prefix` tokens, and the rest is causal.
  static Pattern prefix(int64_t length, int64_t prefix);
  // A sliding window, and the first `global` tokens. Every token sees those, and they see every token. If
  // window.right is 0, the pattern is causal, so no token sees a later one, whether it is global or not.
  static Pattern window(int64_t length, Window window, int64_t global = 0);
  // The tokens are an image's pixels, row by row. Each sees those that are at most `radius` rows and `radius`
  // columns away.
  static Pattern neighbourhood(int64_t height, int64_t width, int64_t radius);
  // A prefix is followed by branches of these lengths, such as several replies to one prompt. It is causal,
  // and no branch sees another.
  static Pattern shared_prefix(int64_t prefix, const std::vector<int64_t>& branches);

  // Joins patterns of one size into one that has a pattern for each sequence of a batch.
  static Pattern stack(const std::vector<Pattern>& patterns);
  // The keys that both patterns keep, and those that either keeps. They must have the same size.
  friend Pattern operator&(const Pattern& a, const Pattern& b);
  friend Pattern operator|(const Pattern& a, const Pattern& b);
  // Returns the pattern of these queries and keys, each counted from 0, in one sequence or in all.
  Pattern slice(Interval queries, Interval keys, std::optional<int> sequence = {}) const;

  // Gives this pattern and all its copies the contents of another of the same size. A CUDA graph that uses it
  // stays valid. The graph is recorded again only if the new tiles need more memory than the old ones have,
  // or the first time that some query does not see its own position.
  void assign(const Pattern& other);

  bool defined() const { return state_ != nullptr; }
  int sequences() const;  // 1 if the whole batch shares the pattern
  int queries() const;
  int keys() const;
  // A query's intervals, in order. None is empty, and no two touch.
  std::span<const Interval> intervals(int query, int sequence = 0) const;
  bool sees(int query, int key, int sequence = 0) const;
  // These two are totals over the sequences.
  int64_t pairs() const;  // of a query and a key that it sees
  TileCounts tiles() const;

  detail::PatternState& state() const;  // not part of the stable interface

 private:
  // Calls keys_of(sequence, query) once for each `step` queries.
  static Pattern build(int64_t sequences, int64_t queries, int64_t keys, int64_t step,
                       const std::function<std::vector<Interval>(int sequence, int query)>& keys_of);
  static Pattern combine(const Pattern& a, const Pattern& b, bool both);

  std::shared_ptr<detail::PatternState> state_;
};

template <class Predicate>
Pattern Pattern::from_predicate(int64_t queries, int64_t keys, const Predicate& sees) {
  return from_intervals(queries, keys, [&](int i) {
    std::vector<Interval> found;
    for (int j = 0; j < keys; ++j) {
      const int begin = j;
      while (j < keys && sees(i, j)) ++j;
      if (j > begin) found.push_back({begin, j});
    }
    return found;
  });
}

}  // namespace ft
