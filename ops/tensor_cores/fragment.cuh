// A warp's share of a tensor-core product, in registers.
//
// Of each 16 x 8 block of an accumulator, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1. Two
// such blocks side by side, rounded to 16 bits, are exactly a block of a left operand. So one product's
// result feeds the next without leaving the registers.
#pragma once

#include "flashtape/core/gpu.cuh"

namespace ft::detail::gpu {

constexpr float kLog2E = 1.44269504F;

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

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

  // The register with columns 8n + lane_column() and the next, of the lane's r-th row.
  __device__ uint32_t& pair(int r, int n) { return block[r / 2][n / 2][n % 2 * 2 + r % 2]; }

  // Stores the first `rows` x `columns` in global memory. The four lanes of a row trade registers, as in
  // transposing a 4 x 4 matrix, so that each has 16 neighbouring bytes.
  template <class T>
  __device__ void write(T* to, int64_t stride, int rows, int columns) {
    const int column = lane() % 4 * 8;
    to += lane_row() * stride + column;
    unrolled<M / 8>([&](int r) {
      unrolled<K / 32>([&](int group) {
        Pack<uint32_t, 4> x;
        unrolled<4>([&](int i) { x.at[i] = pair(r, 4 * group + i); });
        unrolled<4>([&](int swap) {
          const int distance = 1 + swap / 2, low = swap % 2 * (3 - distance), high = low + distance;
          const bool upper = (lane() & distance) != 0;
          const uint32_t got = __shfl_xor_sync(~0U, upper ? x.at[low] : x.at[high], distance);
          x.at[low] = upper ? got : x.at[low];
          x.at[high] = upper ? x.at[high] : got;
        });
        if (8 * r + lane_row() < rows && 32 * group + column < columns) {
          store(reinterpret_cast<uint32_t*>(to + 8 * r * stride + 32 * group), x);
        }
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

  __device__ void scale_rows(const float (&factors)[kRows]) {
    each([&](float& x, int r, int) { x *= factors[r]; });
  }

  template <class T>
  __device__ Operand<M, N> rounded() {
    Operand<M, N> out;
    unrolled<kRows>([&](int r) {
      unrolled<N / 8>([&](int n) { out.pair(r, n) = round_pair<T>(at(r, 8 * n), at(r, 8 * n + 1)); });
    });
    return out;
  }
};

}  // namespace ft::detail::gpu
