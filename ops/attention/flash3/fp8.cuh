// q, k and v in 8 bits (e4m3), for flash3's forward.
//
// Q and K are first rotated by random signs and a Hadamard matrix. That leaves every q.k as it was, but
// spreads an outlier over the whole head, where its rounding errors cancel. Each block of rows then gets its
// own scale.
#pragma once

#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/tensor_cores/tile.cuh"

namespace ft::detail::gpu::hopper {

constexpr int kFp8Rows = 128;         // of a tile, and of a block of Q or K with one scale
constexpr int kFp8ValueBlock = 1024;  // keys of V with one scale

__device__ inline uint32_t round_to_fp8(float a, float b, float c, float d) {
  uint16_t low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(low) : "f"(a), "f"(b));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(high) : "f"(c), "f"(d));
  return low | uint32_t{high} << 16;
}

// Tiles as shared memory holds them, so that each loads as one block.
struct Fp8Tensor {
  PaddedRows layout;
  void* tiles;
  float* scales;  // one for each tile
};

// Q and K are in tiles [128 rows][D]. wgmma cannot transpose 8-bit operands, so V is in tiles [D][128 keys],
// with each 16 keys in the order in which a lane's accumulators hold them: 0 1 8 9, 2 3 10 11, and so on.
struct Fp8Inputs {
  Fp8Tensor q, k, v;
};

// Rounds the inputs, and calls `kernel` with them.
void with_fp8_inputs(const FusedCall& call, const std::function<void(const Fp8Inputs&)>& kernel);

}  // namespace ft::detail::gpu::hopper
