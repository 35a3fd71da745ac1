// Attention over all keys from attention over parts of them: part p's o has the weight l_p exp(m_p - m).
#pragma once

#include "flashtape/core/kernel.h"
#include "flashtape/ops/attention/attention.h"

namespace ft::detail {

template <class R>
struct MergedElement {
  R o, m, l;
};

// One element of o, from `count` parts whose values lie these strides apart.
template <class R>
FT_HOST_DEVICE MergedElement<R> merge_element(int count, const R* o, int64_t o_stride, const R* m, const R* l,
                                              int64_t stride) {
  R most = -kInfinity<R>, total = 0, sum = 0;
  for (int p = 0; p < count; ++p) most = math::max(most, m[p * stride]);
  const R base = most == -kInfinity<R> ? 0 : most;
  for (int p = 0; p < count; ++p) {
    const R weight = l[p * stride] * math::exp(m[p * stride] - base);
    total += weight;
    sum += weight * o[p * o_stride];
  }
  return {total == 0 ? 0 : sum / total, most, total};
}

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
    const int64_t first = group * fan, at = first * rows + statistic;
    const MergedElement<R> merged =
        merge_element(int(math::min(fan, parts - first)), o + (first * rows + row) * dim + d, rows * dim,
                      m + at, l + at, rows);
    merged_o[index] = merged.o;
    if (d == 0) merged_m[group * rows + statistic] = merged.m, merged_l[group * rows + statistic] = merged.l;
  }
};

// From parts that are stacked along a first dimension, dense, and in f32 (or f64).
AttentionState merge_stacked(AttentionState parts);

}  // namespace ft::detail
