// What every kernel needs, also one that is compiled in a user's file.
#pragma once

#include <cstdint>

namespace ft::detail::gpu {

// Lets the next kernel start early too, and waits until the earlier ones have ended.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// A matrix product writes its last rows last, and reads its first rows first. A kernel between two of them
// that goes the other way finds part of its input in cache, and leaves part of its output there.
__device__ inline unsigned block_from_last() { return gridDim.x - 1 - blockIdx.x; }

// Calls f(i) for i in [0, N), unrolled: arrays stay in registers only under constant indices.
template <int N, class F>
__device__ __forceinline__ void unrolled(F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) f(i);
}

}  // namespace ft::detail::gpu
