// A key that no query sees may hold anything. Kernels give it the weight 0, but 0 times NaN is NaN, so they
// get copies of k and v in which it is zeros. Only a call that may have such a key pays for those.
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

// An item is one key, and one of `parts` ranges of the queries. Items store only ones.
struct FindSeenKeys {
  Problem p;
  int parts, kv_heads;  // 1 head, if they all see the same
  uint8_t* seen;        // [rows of k, kv_heads]

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t rows = int64_t{p.packed() ? 1 : p.batch} * p.key_rows, row = index % rows;
    const int part = int(index / rows % parts), kv_head = int(index / rows / parts);
    const Sequence s = p.sequence(p.packed() ? sequence_with(int(row)) : int(row / p.keys));
    const int key = p.packed() ? int(row) - s.first_key : int(row % p.keys);
    const Range all = s.scores.transposed().columns_of(key);
    const int length = ceil_div(all.size(), parts), first = math::min(all.begin + part * length, all.end);
    if (is_seen(s.index, kv_head, key, {first, math::min(first + length, all.end)}))
      seen[row * kv_heads + kv_head] = 1;
  }

 private:
  FT_HOST_DEVICE int sequence_with(int row) const {
    int low = 0;
    for (int high = p.batch; high - low > 1;)
      (p.key_offsets[(low + high) / 2] <= row ? low : high) = (low + high) / 2;
    return low;
  }

  FT_HOST_DEVICE bool is_seen(int b, int kv_head, int key, Range queries) const {
    const ScoreRules& rules = p.rules;
    const int heads = rules.mask.head_bytes == 0 ? 1 : p.group();
    for (TileWalk<kCell> tile(queries, rules.by_key.last_run(b, kv_head, key)); !tile.done();
         tile.advance()) {
      const CellBits* bits = rules.has_pattern ? tile.bits() : nullptr;
      const int end = math::min(queries.end, tile.position + kCell);
      for (int i = math::max(queries.begin, tile.position); i < end; ++i) {
        if (bits != nullptr && !bits->keeps(key, i)) continue;
        for (int h = kv_head * p.group(); h < kv_head * p.group() + heads; ++h) {
          if (!rules.mask || rules.mask.of(b, h).at<uint8_t>(i, key) != 0) return true;
        }
        if (rules.mask.first.query == 0) return false;
      }
    }
    return false;
  }
};

// Each flag stands for `span` 16-bit words, and an item for 8 of those.
struct ZeroUnseenKeys {
  const uint8_t* seen;
  int64_t span;
  uint16_t* words;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t items = ceil_div(span, 8), flag = index / items, first = (index - flag * items) * 8;
    for (int64_t i = first; seen[flag] == 0 && i < math::min(first + 8, span); ++i)
      words[flag * span + i] = 0;
  }
};

// Returns k and v, as copies if the problem may have unseen keys. Its lines must be set.
std::pair<Tensor, Tensor> without_unseen_keys(const Problem& p, const Tensor& k, const Tensor& v);

}  // namespace ft::detail
