// What the tensor-core kernels do to a fragment of scores between their products: masks, dropout, the online
// softmax, and its inverse in backward.
//
// A score normally costs one FMA and one exp2: p = exp2(s * scale * log2 e - m * log2 e). For a huge m the
// two rounded products no longer cancel, so such rows first subtract m itself.
#pragma once

#include <cfloat>

#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/tensor_cores/fragment.cuh"

namespace ft::detail::gpu {

constexpr float kHugeScore = 512;

// A bit for each of a lane's elements of each of its rows.
template <int M>
struct KeptBits {
  uint32_t of[M / 8];

  __device__ KeptBits operator&(KeptBits other) const {
    unrolled<M / 8>([&](int r) { other.of[r] &= of[r]; });
    return other;
  }
};

// For the fragment whose corner is (row, column).
template <int M>
__device__ KeptBits<M> kept_by_band(const BandedMatrix& matrix, int row, int column) {
  const auto left_of = [&](int end) {
    const int x = max(0, end - column - lane_column());
    return __funnelshift_lc(~0U, 0, x / 8 * 2 + min(x % 8, 2));
  };
  KeptBits<M> kept;
  unrolled<M / 8>([&](int r) {
    const Range columns = matrix.columns_of(row + 8 * r + lane_row());
    kept.of[r] = left_of(columns.end) & ~left_of(columns.begin);
  });
  return kept;
}

// The same for a pattern, in a cell that is whole if `bits` is null. Make it early, to hide the load.
template <int M>
struct PatternBits {
  __device__ PatternBits(const CellBits* bits, unsigned row, unsigned column) : is_partial(bits != nullptr) {
    unrolled<M / 8>([&](int r) {
      kept.of[r] = is_partial ? bits->word[row % kCell + 8 * r + lane_row()][lane() % 4] >>
                                    CellBits::bit_of(column / 8 * 8)
                              : ~0U;
    });
  }

  bool is_partial;
  KeptBits<M> kept;
};

// Sets the rest to -infinity. Kernels call it only for fragments on an edge.
template <int M, int N>
__device__ void hide(Accumulator<M, N>& s, const KeptBits<M>& kept) {
  static_assert(N <= 128);
  unrolled<M / 8>([&](int r) {
    unrolled<N / 4>([&](int i) {
      if ((kept.of[r] & 1U << i) == 0) s.at(r, i / 2 * 8 + i % 2) = -kInfinity<float>;
    });
  });
}

// Hides what the band does if the fragment is `on_edge`, and what a pattern does.
template <int M, int N>
__device__ void mask(Accumulator<M, N>& s, const BandedMatrix& matrix, int row, int column, bool on_edge,
                     const PatternBits<M>& pattern = {nullptr, 0, 0}) {
  if (!on_edge && !pattern.is_partial) return;
  hide(s, on_edge ? kept_by_band<M>(matrix, row, column) & pattern.kept : pattern.kept);
}

// Calls f(value) on the elements that dropout removes, from a fragment of S, or of S^T if kTransposed.
template <bool kTransposed, int M, int N, class F>
__device__ void for_dropped(Accumulator<M, N>& s, const DropoutMask& mask, int row, int column, F f) {
  const int odd = lane_row() % 2;
  unrolled<M / 16>([&](int m) {
    unrolled<N / 16>([&](int n) {
      const int row_group = DropoutMask::group_of(row + 16 * m + lane_row());
      const int column_group = DropoutMask::group_of(column + 16 * n + lane_column());
      const Bits bits = kTransposed ? mask.draw(column_group, row_group) : mask.draw(row_group, column_group);
      unrolled<2>([&](int half) {  // the row's slot is 2 half + odd
        const uint32_t of_row = odd ? bits.word[2 * half + 1] : bits.word[2 * half];
        unrolled<4>([&](int slot) {
          if (kTransposed ? mask.drops(bits.word[slot], 2 * half + odd) : mask.drops(of_row, slot)) {
            f(s.at(2 * m + half, 16 * n + DropoutMask::position_of(0, slot)));
          }
        });
      });
    });
  });
}

// The running m and l of a warp's M rows. m is raised only when a score passes it by a slack, so after the
// first tiles a tile needs no shuffle and no correction of O. The probabilities come out kBoost times too
// large, which keeps small ones above the bottom of an 8-bit type. With kExact, every row counts as huge.
template <int M, int kBoost = 1, bool kExact = false>
class OnlineSoftmax {
  static constexpr int kRows = M / 8;

 public:
  using RowFactors = float[kRows];

  // A lane's sum or maximum over a row of a tile, in four chains, so that no instruction waits for the last.
  struct Parts {
    float of[kRows][4];

    template <int N, class Combine>
    __device__ Parts(Accumulator<M, N>& s, Combine combine) : of{} {
      s.each([&](float& x, int r, int c) {
        float& part = of[r][c / 8 % 2 * 2 + c % 2];
        part = c < 16 ? x : combine(part, x);
      });
    }

    template <class Combine>
    __device__ float row(int r, Combine combine) const {
      return combine(combine(of[r][0], of[r][1]), combine(of[r][2], of[r][3]));
    }
  };

  __device__ OnlineSoftmax() {
    unrolled<kRows>([&](int r) { m_[r] = -kInfinity<float>, l_[r] = 0, offset_[r] = FLT_MAX; });
  }

  // Before the first tile. sink_of(r) is the sink of the lane's r-th row. Where P is rounded to 16 bits, m
  // starts well below the sink, so that the keys still set it, and their probabilities keep all of their
  // digits.
  template <class SinkOf>
  __device__ void start_from_sinks(SinkOf sink_of) {
    float start[kRows], correction[kRows];
    unrolled<kRows>([&](int r) { start[r] = sink_of(r) - (kExact ? 0 : 16); });
    raise(start, correction);
    unrolled<kRows>([&](int r) { l_[r] = lane_column() == 0 ? kBoost * __expf(sink_of(r) - base(r)) : 0; });
  }
  __device__ void start_from_sink(float sink) {
    if (sink != -kInfinity<float>) start_from_sinks([&](int) { return sink; });
  }

  // Makes m large enough for a tile. Returns whether it rose: then what O has gathered so far must be
  // multiplied by `correction`.
  template <int N>
  __device__ bool follow_maximum(Accumulator<M, N>& s, float scale, RowFactors& correction) {
    const Parts maxima(s, Max());
    float most[kRows];
    bool passed = huge_;
    unrolled<kRows>([&](int r) {
      most[r] = __fmul_rn(maxima.row(r, Max()), scale);
      passed |= most[r] > m_[r] + kSlack;
    });
    if (!__any_sync(~0U, passed)) return false;
    raise(most, correction);
    if (huge_) s.each([&](float& x, int r, int) { x = __fmul_rn(x, scale) - base(r); });
    return true;
  }

  // Leaves exp(scale * s - m), and returns the sums to add().
  template <int N>
  __device__ Parts exponentiate(Accumulator<M, N>& s, float scale) const {
    const float factor = huge_ ? kLog2E : scale * kLog2E;
    s.each([&](float& x, int r, int) { x = fast_exp2(fmaf(x, factor, offset_[r])); });
    return {s, Plus()};
  }

  __device__ void add(const Parts& sums) {
    unrolled<kRows>([&](int r) { l_[r] += sums.row(r, Plus()); });
  }

  // Unless m is huge, a kernel may guess that it will not rise, and skip follow_maximum(). The sums tell
  // whether that was right, since none of their terms is larger than they are.
  __device__ bool may_guess() const { return !huge_; }
  __device__ static bool guessed_right(const Parts& sums) {
    bool small = true;
    unrolled<kRows>([&](int r) { small &= sums.row(r, Max()) <= kLargest; });
    return __all_sync(~0U, small);
  }

  // Stores the first `rows` rows of `to.m` and `to.l`, and gives what O must be multiplied by: o_scale / l.
  template <class Statistics>
  __device__ void finish(Statistics& to, int64_t statistic, int rows, float o_scale,
                         RowFactors& factors) const {
    unrolled<kRows>([&](int r) {
      const float sum = warp_reduce<4>(l_[r], Plus());
      factors[r] = sum == 0 ? 0 : __fdividef(o_scale, sum);
      if (const int row = 8 * r + lane_row(); lane_column() == 0 && row < rows) {
        static_cast<float*>(to.m)[statistic + row] = m_[r];
        static_cast<float*>(to.l)[statistic + row] = sum * (1.F / kBoost);
      }
    });
  }

 private:
  static_assert(kBoost == 1 || kBoost == 48);
  static constexpr float kLog2Boost = kBoost == 1 ? 0 : 5.5849625F;
  static constexpr float kSlack = kBoost == 1 ? 5 : 2.2F;
  static constexpr float kLargest = kBoost == 1 ? 148 : 433;  // kBoost e^kSlack, which fits f16 or e4m3

  __device__ float base(int r) const { return m_[r] == -kInfinity<float> ? 0 : m_[r]; }

  __device__ void raise(const float (&most)[kRows], RowFactors& correction) {
    bool huge = false;
    unrolled<kRows>([&](int r) {
      const float before = m_[r];
      m_[r] = fmaxf(before, warp_reduce<4>(most[r], Max()));
      correction[r] = fast_exp2((before - base(r)) * kLog2E);
      l_[r] *= correction[r];
      huge |= fabsf(base(r)) > kHugeScore;
    });
    huge_ = kExact || __any_sync(~0U, huge);
    unrolled<kRows>([&](int r) {  // with no m yet, any score overflows, and so fails a guess
      offset_[r] = huge_ ? kLog2Boost : fminf(kLog2Boost - m_[r] * kLog2E, FLT_MAX);
    });
  }

  bool huge_ = kExact;
  float m_[kRows], offset_[kRows];
  float l_[kRows];  // only this lane's share
};

// Turns dP into dS = P (dP - delta). A p that dropout removed comes negated, and leaves as 0. A row's only
// key has p = 1, or `sure` after rounding, and no gradient: dP - delta would be the rounding of o.
__device__ inline void score_gradient(float& p, float& dp, float delta, float keep_scale, float sure) {
  dp = fabsf(p) >= sure ? 0 : fabsf(p) * ((p > 0 ? dp * keep_scale : 0) - delta);
  p = fmaxf(p, 0);
}

// What backward needs to know of N queries: p = exp2((score - shift) * log2 e + offset), where the shift is 0
// unless m is huge; and delta = sum(dO * O).
template <int N>
struct alignas(16) RowTerms {
  enum { kShift, kOffset, kDelta, kCount };
  float term[kCount][N];

  __device__ float of_column(int which, int first, int c) const {
    const float2 pair = *reinterpret_cast<const float2*>(&term[which][first + c / 2 * 2 + lane_column()]);
    return c % 2 == 0 ? pair.x : pair.y;
  }

  // Not 0 in some lane, if any row has a shift.
  __device__ uint32_t lane_shifts() const {
    const auto shifts = load<N / 32>(&term[kShift][lane() * (N / 32)]);
    uint32_t bits = 0;
    unrolled<N / 32>([&](int i) { bits |= __float_as_uint(shifts.at[i]); });
    return bits;
  }

  // These take a fragment of S^T, whose columns are the queries from `first` on.
  template <int M, int Columns>
  __device__ void shift(Accumulator<M, Columns>& s, int first, float scale) const {
    s.each([&](float& x, int, int c) { x = __fmul_rn(x, scale) - of_column(kShift, first, c); });
  }

  // Leaves P^T. After shift(), the scale is 1.
  template <int M, int Columns>
  __device__ void exponentiate(Accumulator<M, Columns>& s, int first, float scale) const {
    s.each(
        [&](float& x, int, int c) { x = fast_exp2(fmaf(x, scale * kLog2E, of_column(kOffset, first, c))); });
  }

  // Turns dP^T into dS^T.
  template <bool kDropout, int M, int Columns>
  __device__ void score_gradients(Accumulator<M, Columns>& p, Accumulator<M, Columns>& dp, int first,
                                  float keep_scale) const {
    dp.each([&](float& x, int r, int c) {
      float& probability = p.at(r, c);
      if constexpr (kDropout) {
        score_gradient(probability, x, of_column(kDelta, first, c), keep_scale, 0.99999F);
      } else {
        x = probability * (x - of_column(kDelta, first, c));
      }
    });
  }
};

}  // namespace ft::detail::gpu
