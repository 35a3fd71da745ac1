// A warp's share of a tensor-core product, in registers.
//
// Of each 16 x 8 block of an accumulator, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1. Two
// such blocks side by side, rounded to 16 bits, are exactly a block of a left operand. So one product's
// result feeds the next without leaving the registers.
#pragma once

#include "flashtape/core/gpu.cuh"

namespace ft::detail::gpu {

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int lane_row() { return lane() / 4; }
__device__ inline int lane_column() { return lane() % 4 * 2; }

// Two floats as one register of two T.
template <class T>
__device__ uint32_t round_pair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

// M x K 16-bit values.
template <int M, int K>
struct Operand {
  uint32_t block[M / 16][K / 16][4];

  __device__ void left(int m, int k, uint32_t (&out)[4]) const {
    unrolled<4>([&](int i) { out[i] = block[m][k][i]; });
  }

  // Calls f(row, column, pair) for this lane's pairs of neighbours.
  template <class F>
  __device__ void each_pair(F f) const {
    unrolled<M / 8>([&](int r) {
      unrolled<K / 8>([&](int n) {
        f(8 * r + lane_row(), 8 * n + lane_column(), block[r / 2][n / 2][n % 2 * 2 + r % 2]);
      });
    });
  }
};

// M x N floats. A lane's r-th row is row 8r + lane_row(), and its column c is column c + lane_column().
template <int M, int N>
struct Accumulator {
  static constexpr int kRows = M / 8;  // that a lane has a share of
  float block[M / 16][N / 8][4];

  __device__ float& at(int r, int c) { return block[r / 2][c / 8][r % 2 * 2 + c % 2]; }

  // Calls f(value, r, c) for this lane's elements.
  template <class F>
  __device__ void each(F f) {
    unrolled<N / 4>(
        [&](int i) { unrolled<kRows>([&](int r) { f(at(r, i / 2 * 8 + i % 2), r, i / 2 * 8 + i % 2); }); });
  }

  __device__ void scale(float factor) {
    each([&](float& x, int, int) { x *= factor; });
  }

  template <class T>
  __device__ Operand<M, N> rounded() {
    Operand<M, N> out;
    unrolled<kRows>([&](int r) {
      unrolled<N / 8>([&](int n) {
        out.block[r / 2][n / 2][n % 2 * 2 + r % 2] = round_pair<T>(at(r, 8 * n), at(r, 8 * n + 1));
      });
    });
    return out;
  }
};

}  // namespace ft::detail::gpu
