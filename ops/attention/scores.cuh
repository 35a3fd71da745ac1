// What the tensor-core kernels do to a fragment of scores between their products: masks, dropout, the online
// softmax, and its inverse in backward.
//
// A score normally costs one FMA and one exp2: p = exp2(s * scale * log2 e - m * log2 e). For a huge m the
// two rounded products no longer cancel, so such rows first subtract m itself.
#pragma once

#include "flashtape/ops/attention/fragment.cuh"
#include "flashtape/ops/attention/problem.h"

namespace ft::detail::gpu {

constexpr float kLog2E = 1.44269504F;
constexpr float kHugeScore = 512;

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float cubic_exp2(float x) {
  x = fmaxf(x, -127);
  const float shifted = x + 0x1.8p23F;
  const float f = x - (shifted - 0x1.8p23F);
  const float p = fmaf(fmaf(fmaf(0.0550089F, f, 0.2422110F), f, 0.6932829F), f, 1);
  return __uint_as_float(__float_as_uint(p) + (__float_as_uint(shifted) << 23));
}

// Sets what `matrix` does not keep to -infinity, in the fragment whose corner is (row, column).
// Kernels call it only for fragments on an edge.
template <int M, int N>
__device__ void mask(Accumulator<M, N>& s, const BandedMatrix& matrix, int row, int column) {
  Range kept[M / 8];
  unrolled<M / 8>([&](int r) {
    const Range columns = matrix.columns_of(row + 8 * r + lane_row());
    kept[r] = {columns.begin - column - lane_column(), columns.end - column - lane_column()};
  });
  s.each([&](float& x, int r, int c) { x = kept[r].contains(c) ? x : -kInfinity<float>; });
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
// first tiles a tile needs no shuffle and no correction of O. The probabilities come out 2^kBoost times too
// large, which keeps small ones above the bottom of an 8-bit type.
template <int M, int kBoost = 0>
class OnlineSoftmax {
 public:
  using RowFactors = float[M / 8];

  __device__ OnlineSoftmax() {
    unrolled<kRows>([&](int r) { m_[r] = -kInfinity<float>, l_[r] = 0, offset_[r] = 0; });
  }

  // Turns raw scores into exp(scale * s - m). Returns whether m rose: then what O has gathered so far must be
  // multiplied by `correction`.
  template <int N>
  __device__ bool update(Accumulator<M, N>& s, float scale, RowFactors& correction) {
    float most[kRows] = {};
    s.each([&](float& x, int r, int c) { most[r] = c == 0 ? x : fmaxf(most[r], x); });
    bool passed = false;
    unrolled<kRows>([&](int r) {
      most[r] = __fmul_rn(most[r], scale);
      passed |= most[r] > m_[r] + kSlack;
      correction[r] = 1;
    });
    const bool rose = __any_sync(~0U, passed);
    if (rose) raise(most, correction);
    if (huge_) {
      s.each([&](float& x, int r, int) { l_[r] += x = exp2f(fmaf(__fmul_rn(x, scale) - base(r), kLog2E, kBoost)); });
    } else {
      s.each([&](float& x, int r, int c) {
        x = fmaf(x, scale * kLog2E, offset_[r]);
#ifdef FT_POLY
        if (c / 8 % FT_POLY == 0) { l_[r] += x = cubic_exp2(x); return; }
#endif
        l_[r] += x = fast_exp2(x);
      });
    }
    return rose;
  }

  // Stores m and l of the first `rows` rows, and gives what O must be multiplied by: o_scale / l.
  __device__ void finish(const FusedCall& call, int64_t statistic, int rows, float o_scale, RowFactors& factors) const {
    unrolled<kRows>([&](int r) {
      const float sum = warp_reduce<4>(l_[r], Plus());
      factors[r] = sum == 0 ? 0 : __fdividef(o_scale, sum);
      if (const int row = 8 * r + lane_row(); lane_column() == 0 && row < rows) {
        static_cast<float*>(call.m)[statistic + row] = m_[r];
        static_cast<float*>(call.l)[statistic + row] = sum * (1.F / (1 << kBoost));
      }
    });
  }

 private:
  static constexpr int kRows = M / 8;
  static constexpr float kSlack = kBoost == 0 ? 5 : 0.5F;  // e^5 fits f16, and 256 e^0.5 fits e4m3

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
    huge_ = __any_sync(~0U, huge);
    unrolled<kRows>([&](int r) { offset_[r] = kBoost - base(r) * kLog2E; });
  }

  bool huge_ = false;
  float m_[kRows], offset_[kRows];
  float l_[kRows];  // only this lane's share
};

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

  __device__ bool any_huge() const {
    bool huge = false;
    unrolled<N / 32>([&](int i) { huge |= term[kShift][32 * i + lane()] != 0; });
    return __any_sync(~0U, huge);
  }

  // Turns a fragment of S^T, whose columns are the queries from `first` on, into P^T.
  template <int M, int Columns>
  __device__ void probabilities(Accumulator<M, Columns>& s, int first, float scale, bool huge) const {
    const auto offset = [&](int c) { return of_column(kOffset, first, c); };
    if (huge) {
      s.each([&](float& x, int, int c) { x = exp2f(fmaf(__fmul_rn(x, scale) - of_column(kShift, first, c), kLog2E, offset(c))); });
    } else {
      s.each([&](float& x, int, int c) { x = fast_exp2(fmaf(x, scale * kLog2E, offset(c))); });
    }
  }

  // Turns dP^T into dS^T = P^T (dP^T - delta). With dropout, the dropped elements of p come negated, and
  // leave as 0.
  template <bool kDropout, int M, int Columns>
  __device__ void score_gradients(Accumulator<M, Columns>& p, Accumulator<M, Columns>& dp, int first,
                                  float keep_scale) const {
    dp.each([&](float& x, int r, int c) {
      float& probability = p.at(r, c);
      if constexpr (kDropout) {
        x = fabsf(probability) * ((probability > 0 ? x * keep_scale : 0) - of_column(kDelta, first, c));
        probability = fmaxf(probability, 0);
      } else {
        x = probability * (x - of_column(kDelta, first, c));
      }
    });
  }
};

}  // namespace ft::detail::gpu
