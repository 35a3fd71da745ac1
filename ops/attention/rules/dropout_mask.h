// Which probabilities dropout removes, the same on every backend.
//
// One Philox call decides 4 queries x 4 keys, a byte each. The four are positions 2g, 2g + 1, 2g + 8 and
// 2g + 9 of a run of 16: the columns that one thread holds of a tensor-core fragment. The same grouping along
// both axes makes the mask as cheap for a fragment of S^T as for one of S.
#pragma once

#include "flashtape/core/kernel.h"
#include "flashtape/core/philox.h"

namespace ft::detail {

struct AttentionDropout {
  random::Stream stream;
  uint32_t threshold;  // smaller bytes are dropped; 0 is no dropout
  // Where the call lies in a larger one: its first sequence and head, and its first groups of queries and
  // keys.
  int sequence = 0, head = 0, query_group = 0, key_group = 0;

  template <class R = float>
  FT_HOST_DEVICE R keep_scale() const {
    return R{256} / static_cast<R>(256 - threshold);
  }
};

// The mask of one head of one sequence.
class DropoutMask {
 public:
  FT_HOST_DEVICE DropoutMask(const AttentionDropout& dropout, int sequence, int head)
      : philox_(dropout.threshold == 0 ? Philox(0) : Philox(dropout.stream)),
        threshold_(dropout.threshold),
        sequence_(dropout.sequence + sequence),
        head_(dropout.head + head),
        query_group_(dropout.query_group),
        key_group_(dropout.key_group) {}

  FT_HOST_DEVICE static int group_of(int position) { return position >> 4 << 2 | (position >> 1 & 3); }
  FT_HOST_DEVICE static int slot_of(int position) { return (position & 1) | (position >> 2 & 2); }
  FT_HOST_DEVICE static int position_of(int group, int slot) {
    return group >> 2 << 4 | (slot & 2) << 2 | (group & 3) << 1 | (slot & 1);
  }

  // Word i of the result is for the query in slot i, and its byte j for the key in slot j.
  FT_HOST_DEVICE Bits draw(int query_group, int key_group) const {
    return philox_(key_group_ + key_group, query_group_ + query_group, head_, sequence_);
  }
  FT_HOST_DEVICE bool drops(uint32_t word, int key_slot) const {
    return (word >> 8 * key_slot & 0xFF) < threshold_;
  }

  // Calls f(query, key, dropped) for the 16 elements of a group.
  template <class F>
  FT_HOST_DEVICE void each(int query_group, int key_group, F f) const {
    const Bits bits = draw(query_group, key_group);
    for (int i = 0; i < 4; ++i) {
      for (int j = 0; j < 4; ++j)
        f(position_of(query_group, i), position_of(key_group, j), drops(bits.word[i], j));
    }
  }

 private:
  Philox philox_;
  uint32_t threshold_;
  int sequence_, head_, query_group_, key_group_;
};

// The unfused op's dropout, on dense probabilities [B, Hq, Tq, Tk]. An index is one group of one head.
template <class T>
struct DropProbabilities {
  AttentionDropout dropout;
  int first_sequence, heads, queries, keys;
  const T* x;
  T* y;

  FT_HOST_DEVICE static int groups(int length) { return ceil_div(length, 16) * 4; }

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t line = index / groups(keys);
    const int64_t matrix = line / groups(queries);
    const DropoutMask mask(dropout, first_sequence + static_cast<int>(matrix / heads),
                           static_cast<int>(matrix % heads));
    const auto scale = dropout.keep_scale<Real<T>>();
    mask.each(static_cast<int>(line % groups(queries)), static_cast<int>(index % groups(keys)),
              [&](int i, int j, bool dropped) {
                const int64_t at = (matrix * queries + i) * keys + j;
                if (i < queries && j < keys) y[at] = narrow<T>(dropped ? 0 : widen(x[at]) * scale);
              });
  }
};

}  // namespace ft::detail
