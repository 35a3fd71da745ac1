// The rules of rules.h on a fragment of scores, a pass for each. The fragment stands for `scale` times its
// values; the first pass that adds to them multiplies that in, so a call with only a mask pays for none.
#pragma once

#include "flashtape/ops/attention/rules/mask_tiles.cuh"
#include "flashtape/ops/attention/tensor_core/scores.cuh"

namespace ft::detail::gpu {

// A fragment of S, or of S^T if kTransposed, whose corner is (row, column) of `matrix`.
template <bool kTransposed, int M, int N>
struct FragmentRules {
  using Scores = Accumulator<M, N>;

  Scores& s;
  HeadRules<float> rules;
  BandedMatrix matrix;
  int row, column;
  float scale;

  // Calls on_slope(r, c, slope) with the derivative of each capped score.
  template <bool kExact = false, class OnSlope>
  __device__ void cap(OnSlope on_slope) {
    if (rules.softcap == 0) return;
    s.each([&](float& x, int r, int c) {
      x = rules.cap_ratio<kExact>(__fmul_rn(x, scale));
      on_slope(r, c, rules.cap_slope(x));
    });
    scale = rules.softcap;
  }
  template <bool kExact = false>
  __device__ void cap() {
    cap<kExact>([](int, int, float) {});
  }

  template <class Term>
  __device__ void add(Term term) {
    s.each([&](float& x, int r, int c) { x = fmaf(x, scale, term(r, c)); });
    scale = 1;
  }

  __device__ void add_bias() {
    if (rules.bias)
      add([&](int r, int c) { return at(r, c, [&](int i, int j) { return rules.bias_at(i, j); }); });
  }

  // ALiBi, the mask if the tile is `mixed`, and the band. Then the scale is positive, as the softmax needs.
  __device__ void finish(bool mixed) {
    if (rules.slope != 0 || scale < kLeastScale) {
      add([&](int r, int c) {
        const int y = row + 8 * r + lane_row(), x = column + c + lane_column();
        return kTransposed ? rules.alibi(x, y) : rules.alibi(y, x);
      });
    }
    if (!mixed && matrix.keeps_all(row, M, column, N)) return;
    KeptBits<M> kept = kept_by_band<M>(matrix, row, column);
    if (mixed) {
#pragma unroll 8
      for (int i = 0; i < N / 4; ++i) {
        unrolled<M / 8>([&](int r) {
          const bool keeps =
              at(r, i / 2 * 8 + i % 2, [&](int query, int key) { return rules.keeps(query, key); });
          kept.of[r] &= ~(uint32_t{!keeps} << i);
        });
      }
    }
    hide(s, kept);
  }

  // From a fragment of dS^T. A bias that all queries share gets one addition for each key.
  __device__ void add_bias_gradient(Scores& ds) const {
    static_assert(kTransposed);
    if (!rules.dbias) return;
    float sums[M / 8] = {};
    ds.each([&](float& x, int r, int c) {
      const int key = row + 8 * r + lane_row(), query = column + c + lane_column();
      if (key >= matrix.rows || query >= matrix.columns) return;
      sums[r] += x;
      if (rules.dbias.query != 0 && x != 0) atomicAdd(&rules.dbias.at<float>(query, key), x);
    });
    if (rules.dbias.query != 0) return;
    unrolled<M / 8>([&](int r) {
      const float sum = warp_reduce<4>(sums[r], Plus());
      const int key = row + 8 * r + lane_row();
      if (lane_column() == 0 && key < matrix.rows) atomicAdd(&rules.dbias.at<float>(0, key), sum);
    });
  }

 private:
  // f(query, key) for an element; for one outside the matrix, which the band hides, the nearest inside.
  template <class F>
  __device__ auto at(int r, int c, F f) const {
    const int y = min(row + 8 * r + lane_row(), matrix.rows - 1);
    const int x = min(column + c + lane_column(), matrix.columns - 1);
    return kTransposed ? f(x, y) : f(y, x);
  }
};

}  // namespace ft::detail::gpu
