// The rules of rules.h on a fragment of scores, a pass for each. The fragment stands for `scale` times its
// values; the first pass that adds to them multiplies that in, so a call with only a mask pays for none.
#pragma once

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

  __device__ void add_relative_bias() {
    constexpr int kSign = kTransposed ? -1 : 1;
    const float* own = rules.relative + kSign * (column + lane_column() - row - lane_row());
    add([&](int r, int c) { return __ldg(own + kSign * (c - 8 * r)); });
  }

  __device__ void add_biases() {
    if (rules.relative != nullptr) add_relative_bias();
    if (rules.bias)
      add([&](int r, int c) { return at(r, c, [&](int i, int j) { return rules.bias_at(i, j); }); });
  }

  // ALiBi, and then what the band, the pattern and the mask hide in a tile with these TileWalk::bits(). Then
  // the scale is positive, as the softmax needs.
  __device__ void finish(const CellBits* bits) {
    if (rules.slope != 0 || scale < kLeastScale) {
      add([&](int r, int c) {
        const int y = row + 8 * r + lane_row(), x = column + c + lane_column();
        return kTransposed ? rules.alibi(x, y) : rules.alibi(y, x);
      });
    }
    const bool is_masked = rules.is_masked(bits);
    if (!is_masked && bits == nullptr && matrix.keeps_all(row, M, column, N)) return;
    KeptBits<M> kept = kept_by_band<M>(matrix, row, column) &
                       PatternBits<M>(rules.has_pattern ? bits : nullptr, row, column).kept;
    if (is_masked) {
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

  // The same for the relative bias, which takes the sums along the diagonals. Those go in blocks of 8, and
  // block n starts at column 8n of the first row. A lane has two elements of a block in each of its rows. It
  // gives the second to a lane whose first is on the same diagonal, and then the four lanes with one diagonal
  // add up.
  __device__ void add_relative_gradient(Scores& ds) const {
    static_assert(kTransposed && M == 16);
    if (!rules.drelative) return;
    int own;  // It is read anew, so that what follows from it takes no registers in the rest of a kernel's
              // loop.
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(own));
    const int g = own / 4, x = own % 4 * 2;
    const auto lane_at = [](int down, int across) { return down % 8 * 4 + (across + 8) % 8 / 2; };
    const auto both_rows = [&](int n,
                               int e) {  // columns 8n + x + e of the upper row, and 8 more of the lower
      const auto element = [&](int r, int c) { return 0 <= c && c < N ? ds.at(r, c + e) : 0; };
      return element(0, 8 * n) + element(1, 8 * n + 8);
    };
    float mine = 0;
    unrolled<N / 8 + 2>([&](int i) {
      const auto part = [&](int e) { return x + e >= g ? both_rows(i - 2, e) : both_rows(i - 1, e); };
      float sum = part(0) + __shfl_sync(~0U, part(1), lane_at(g ^ 1, x - g % 2 * 2));
      sum += __shfl_sync(~0U, sum, lane_at(g + 2, x + 2));
      sum += __shfl_sync(~0U, sum, lane_at(g + 4, x + 4));
      if (g / 2 == i % 4) mine = sum;
      if (i % 4 != 3 && i != N / 8 + 1) return;
      rules.drelative.add(row - column - 8 * (i / 4 * 4 + g / 2 - 2) - (x - g + 8) % 8, mine);
      mine = 0;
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
