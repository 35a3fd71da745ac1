#include "flashtape/core/each.cuh"
#include "flashtape/ops/matmul/fp8_kernels.h"

namespace ft::detail {
namespace {

// Magnitudes compare as their bits do.
__global__ void __launch_bounds__(256) largest_magnitude_kernel(LargestMagnitude kernel) {
  gpu::await_earlier_kernels();
  const auto* packs = reinterpret_cast<const uint4*>(kernel.x);
  uint32_t pair = 0;
#pragma unroll 4
  for (int64_t i = gpu::global_thread(); i < kernel.count / 8; i += int64_t{gridDim.x} * blockDim.x) {
    const uint4 x = packs[i];
    for (const uint32_t word : {x.x, x.y, x.z, x.w}) pair = __vmaxu2(pair, word & 0x7FFF7FFF);
  }
  const uint32_t bits = __reduce_max_sync(~0U, max(pair << 16, pair & 0xFFFF0000));
  __shared__ uint32_t of_warp[8];
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = bits;
  __syncthreads();
  const uint32_t of_block = __reduce_max_sync(~0U, of_warp[threadIdx.x % 8]);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(kernel.largest), of_block);
}

}  // namespace

void LargestMagnitude::cuda() const {
  const int64_t blocks = std::min<int64_t>(ceil_div(count, 256 * 8), 8 * gpu::properties().multiprocessors);
  gpu::launch_early(largest_magnitude_kernel, {blocks, 256}, *this);
}

template void Each<RoundToFp8<Fp8Format::e4m3>>::cuda() const;
template void Each<RoundToFp8<Fp8Format::e5m2>>::cuda() const;

}  // namespace ft::detail
