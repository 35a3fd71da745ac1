// The tiled kernel's vocabulary: f32 tiles in shared memory, and products of them that keep f32's precision.
//
// The tensor cores read 11 bits of a float (TF32). So each factor is split into those bits and the rest, and
// three products replace one: low x high, high x low, and high x high. What that leaves out is about f32's
// own rounding. Their accumulator truncates, so it takes only short sums, which are then added in f32.
#pragma once

#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail::gpu::split {

constexpr int kThreads = 128;

template <int N>
struct Halves {
  uint32_t high[N], low[N];

  __device__ explicit Halves(const Pack<float, N>& x) {
    unrolled<N>([&](int i) {
      high[i] = (__float_as_uint(x.at[i]) + 0x1000) & 0xFFFFE000;
      low[i] = __float_as_uint(x.at[i] - __uint_as_float(high[i]));
    });
  }
};

// c [16, 8] += a [16, 8] b [8, 8]. A lane has two steps of the sum: a0 and a2 of one row, and a1 and a3 of
// another.
__device__ inline void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                           uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ inline float read(DType dtype, const void* data, int64_t at) {
  if (dtype == DType::f32) return static_cast<const float*>(data)[at];
  const uint16_t bits = static_cast<const uint16_t*>(data)[at];
  return dtype == DType::bf16 ? widen(BFloat16{bits}) : widen(Float16{bits});
}

// With this padding, both products read 16 bytes a lane without a bank conflict.
template <int kRows, int D>
struct alignas(16) Tile {
  float at[kRows][D + 4];

  // The block starts to copy `count` rows of one head, from `first` on; the rest becomes zeros.
  __device__ void load(const FusedCall& call, const Strided& x, int b, int first, int head, int count) {
    const int64_t corner = b * x.batch + first * x.row + head * x.head;
    const bool wide = call.dtype == DType::f32 && x.column == 1 &&
                      (reinterpret_cast<intptr_t>(x.data) / 4 | corner | x.row | x.size) % 4 == 0;
    if (wide) {
      constexpr int kRowsAtOnce = kThreads / (D / 4);
      const int row = threadIdx.x / (D / 4), d = threadIdx.x % (D / 4) * 4;
      const float* from = static_cast<const float*>(x.data) + corner + row * x.row + d;
#pragma unroll 4
      for (int i = row; i < kRows; i += kRowsAtOnce, from += kRowsAtOnce * x.row)
        ampere::copy_16_bytes(&at[i][d], from, i < count && d < x.size);
      return;
    }
#pragma unroll 4
    for (int n = threadIdx.x; n < kRows * D; n += kThreads) {
      const int i = n / D, d = n % D;
      at[i][d] = i < count && d < x.size ? read(call.dtype, x.data, corner + i * x.row + d * x.column) : 0;
    }
  }
};

// The 16 rows of x from `row` on, times y^T. With kSwapped it gives the bits that y x^T would.
template <bool kSwapped, int M, int N, int D>
__device__ Accumulator<16, N> dot_rows(const Tile<M, D>& x, int row, const Tile<N, D>& y, int dim) {
  Accumulator<16, N> s{};
#pragma unroll 1
  for (int first = 0; first < dim; first += 32) {
    unrolled<2>([&](int half) {
      const int d = first + 4 * lane_column() + 4 * half;
      const Halves<4> upper(load<4>(&x.at[row + lane_row()][d])),
          lower(load<4>(&x.at[row + lane_row() + 8][d]));
      unrolled<N / 8>([&](int n) {
        const Halves<4> right(load<4>(&y.at[8 * n + lane_row()][d]));
        float part[4] = {};
        unrolled<6>([&](int turn) {  // the small terms first
          const int term = turn / 2, i = turn % 2 * 2;
          const bool left_low = term == (kSwapped ? 1 : 0), right_low = term == (kSwapped ? 0 : 1);
          const uint32_t *a = left_low ? upper.low : upper.high, *c = left_low ? lower.low : lower.high;
          const uint32_t* b = right_low ? right.low : right.high;
          mma(part, a[i], c[i], a[i + 1], c[i + 1], b[i], b[i + 1]);
        });
        unrolled<4>([&](int i) { s.block[0][n][i] += part[i]; });
      });
    });
  }
  return s;
}

// 16 rows of C columns of a head, from `first_column` on. Within each 32, a lane has the 8 from 4
// lane_column().
template <int C>
struct Sums : Accumulator<16, C> {
  // += p x.
  template <int N, int D>
  __device__ void add_product(const Accumulator<16, N>& p, const Tile<N, D>& x, int first_column, int dim) {
    unrolled<C / 32>([&](int group) {
      if (first_column + 32 * group >= dim) return;
      float parts[4][4] = {};
      unrolled<N / 8>([&](int n) {
        const float(&block)[4] = p.block[0][n];
        const Halves<4> a({block[0], block[2], block[1], block[3]});
        const float* from = &x.at[8 * n + lane_column()][first_column + 32 * group + 4 * lane_row()];
        const Halves<4> even(load<4>(from)), odd(load<4>(from + D + 4));
        unrolled<4>([&](int j) {
          mma(parts[j], a.low[0], a.low[1], a.low[2], a.low[3], even.high[j], odd.high[j]);
          mma(parts[j], a.high[0], a.high[1], a.high[2], a.high[3], even.low[j], odd.low[j]);
          mma(parts[j], a.high[0], a.high[1], a.high[2], a.high[3], even.high[j], odd.high[j]);
        });
      });
      unrolled<16>([&](int i) { this->block[0][4 * group + i / 4][i % 4] += parts[i / 4][i % 4]; });
    });
  }

  __device__ void write(const FusedCall& call, const Strided& x, int b, int first, int head, int count,
                        int first_column) {
    unrolled<C / 8>([&](int i) {
      const int group = i / 4, row = lane_row() + i / 2 % 2 * 8;
      const int d = first_column + 32 * group + 4 * (lane_column() + i % 2);
      const auto value = [&](int j) { return this->block[0][4 * group + j][i % 4]; };
      if (row >= count || d >= x.size) return;
      write_four(call.dtype, x.data, b * x.batch + (first + row) * x.row + head * x.head + d, x.size - d,
                 {value(0), value(1), value(2), value(3)});
    });
  }

 private:
  __device__ __noinline__ static void write_four(DType dtype, void* data, int64_t at, int count,
                                                 Pack<float, 4> x) {
    float* wide = static_cast<float*>(data) + at;
    if (dtype == DType::f32 && count >= 4 && reinterpret_cast<uintptr_t>(wide) % 16 == 0)
      return store(wide, x);
    unrolled<4>([&](int j) {
      if (j >= count) return;
      if (dtype == DType::f32) wide[j] = x.at[j];
      if (dtype == DType::bf16) static_cast<BFloat16*>(data)[at + j] = narrow<BFloat16>(x.at[j]);
      if (dtype == DType::f16) static_cast<Float16*>(data)[at + j] = narrow<Float16>(x.at[j]);
    });
  }
};

}  // namespace ft::detail::gpu::split
