// Attention of one new token for each sequence. Its cost is reading the cache, so the keys are split into
// runs until the device is full; each run gives a partial o, m and l, and those are merged.
//
// The kernels read the sequences' lengths on the device. A CUDA graph of them stays right as the sequences
// grow.
#pragma once

#include "flashtape/core/rows.h"
#include "flashtape/ops/kv_cache/pages.h"

namespace ft::detail {

// The call's k and v are those of the new tokens. Its o is [splits, B, Hq, Dv], and its m and l are
// [splits, B, Hq], all in f32 (or f64).
struct DecodeCall : FusedCall {
  CachePages pages;
  const int32_t* positions;  // [B], of the new tokens
  int splits;

  // A token's scores: one row.
  FT_HOST_DEVICE BandedMatrix scores_at(int position) const {
    return BandedMatrix::make(1, position + 1, band(1, position + 1));
  }
};

// For any dtype and head size, on either device. A row is one run of one head: online softmax, a key at a
// time.
template <class T>
struct DecodeRun {
  using R = Real<T>;
  using Element = R;
  DecodeCall call;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int head = int(row.index % call.heads), b = int(row.index / call.heads % call.batch);
    const BandedMatrix scores = call.scores_at(call.positions[b]);
    const int run = int(row.index / call.heads / call.batch);
    const Range seen = scores.columns_of(0);
    const int length = round_up(ceil_div(seen.size(), call.splits), 16), first = seen.begin + run * length;
    const HeadRules<R> rules = call.rules.template of<R>(b, head, scores.columns - 1);
    const T* q = call.q.template at<T>(b, 0, head);
    R* o = static_cast<R*>(call.o.data) + row.index * row.width;
    const Row of_keys{row.index, call.pages.dim};
    R m = run == 0 ? call.rules.template sink<R>(head) : -kInfinity<R>, l = m == -kInfinity<R> ? 0 : 1;
    row.map(o, [](int) { return R{0}; });
    for (int key = first; key < math::min(first + length, seen.end); ++key) {
      if (!call.rules.pattern_keeps(b, scores.columns - 1, key)) continue;
      const int64_t at = call.pages.row(b, key, head / call.group());
      const R dot = of_keys.sum([](int, R x, R y) { return x * y; }, q, call.pages.template key<const T>(at));
      const R score = rules.score(dot * R(call.scale), 0, key);
      if (score == -kInfinity<R>) continue;
      const R smaller = math::exp(-std::abs(score - m));
      const R correction = score > m ? smaller : 1, p = score > m ? 1 : smaller;
      m = math::max(m, score);
      l = l * correction + p;
      row.map(
          o, [=](int, R sum, R v) { return sum * correction + p * v; }, o,
          call.pages.template value<const T>(at));
    }
    row.map(
        o, [=](int, R sum) { return l == 0 ? 0 : sum / l; }, o);
    if (row.leader()) static_cast<R*>(call.m)[row.index] = m, static_cast<R*>(call.l)[row.index] = l;
  }
};

// For 16-bit types and head sizes that are multiples of 8. It also stores the new tokens in their pages. A
// split has several runs, which its block merges. If there is only one split, o has the call's dtype.
struct TensorCoreDecode {
  static constexpr int kHeads = 16;  // of q, at most, in a block

  const DecodeCall& call;
  int team;  // the sequences of a block. Several need one split, and neither a window nor rules for single
             // scores.

  FT_HOST_DEVICE static constexpr int runs_of_a_split(int dim) { return dim <= 64 ? 8 : dim <= 128 ? 4 : 2; }
  void cuda() const;
};

// Stores k and v [B, 1, Hkv, D], and attends with q [B, 1, Hq, D]. `lengths` count the new tokens, and decide
// only how many splits there are.
Tensor decode(const Problem& problem, const Tensor& q, const Tensor& k, const Tensor& v,
              const CachePages& pages, const int32_t* positions, const std::vector<int>& lengths);

}  // namespace ft::detail
