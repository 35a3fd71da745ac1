// Attention over all keys from attention over parts of them: part p's o has the weight l_p exp(m_p - m).
#pragma once

#include "flashtape/core/kernel.h"
#include "flashtape/ops/attention/attention.h"

namespace ft::detail {

// An item is one element of the o that merges `fan` neighbouring parts.
template <class R>
struct MergeParts {
  int64_t parts, fan, rows;  // rows of a part: B x T x H
  int tokens, heads, dim;
  const R *o, *m, *l;  // [parts, B, T, H, D], and [parts, B, H, T]
  R *merged_o, *merged_m, *merged_l;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t group = index / dim / rows, row = index / dim % rows, d = index % dim;
    const int64_t token = row / heads;
    const int64_t statistic = (token / tokens * heads + row % heads) * tokens + token % tokens;
    const int64_t first = group * fan, last = math::min(parts, first + fan);
    R most = -kInfinity<R>, total = 0, sum = 0;
    for (int64_t p = first; p < last; ++p) most = math::max(most, m[p * rows + statistic]);
    const R base = most == -kInfinity<R> ? 0 : most;
    for (int64_t p = first; p < last; ++p) {
      const R weight = l[p * rows + statistic] * math::exp(m[p * rows + statistic] - base);
      total += weight;
      sum += weight * o[(p * rows + row) * dim + d];
    }
    merged_o[index] = total == 0 ? 0 : sum / total;
    if (d == 0) merged_m[group * rows + statistic] = most, merged_l[group * rows + statistic] = total;
  }
};

// From parts that are stacked along a first dimension, dense, and in f32 (or f64).
AttentionState merge_stacked(AttentionState parts);

}  // namespace ft::detail
