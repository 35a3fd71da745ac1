// What every .cu file needs: checked calls and launches.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <cstdint>

#include "flashtape/core/gpu.h"
#include "flashtape/core/intrinsics.cuh"
#include "flashtape/core/kernel.h"
#include "flashtape/core/shared_library.h"

namespace ft::detail::gpu {

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) fail("CUDA: ", what, ": ", cudaGetErrorString(status));
}

// A function of the driver, found at run time so that the program also starts where there is no driver.
void* driver_function(const char* name);
#define FT_DRIVER(name) reinterpret_cast<decltype(&name)>(::ft::detail::gpu::driver_function(#name))

// cuBLASLt is loaded on first use: it takes 200 MiB, and a run on the CPU must not need it installed.
const SharedLibrary& cublas();

struct Grid {
  int64_t blocks;  // always along x, which alone has room for 2^31
  dim3 threads;
  size_t shared_bytes = 0;
};

// A kernel is known only to the copy of the CUDA runtime that it was linked with, whose launcher must start
// it.
using Launcher = decltype(cudaLaunchKernelExC);
void launch_with_arguments(const void* kernel, const Grid& grid, const void** arguments, bool early,
                           Launcher* launcher = cudaLaunchKernelExC);

template <class... Params>
void launch(void (*kernel)(Params...), const Grid& grid, const std::type_identity_t<Params>&... args) {
  const void* arguments[]{&args...};
  launch_with_arguments(reinterpret_cast<const void*>(kernel), grid, arguments, /*early=*/false);
}

// From Hopper on, this kernel may start while the one before it still runs (a programmatic dependent launch),
// which hides the gap between two small kernels. It must call await_earlier_kernels() before it reads or
// writes global memory.
template <class... Params>
void launch_early(void (*kernel)(Params...), const Grid& grid, const std::type_identity_t<Params>&... args) {
  const void* arguments[]{&args...};
  launch_with_arguments(reinterpret_cast<const void*>(kernel), grid, arguments, /*early=*/true);
}

// The threads along x start to bring these elements into L2. That is safe before await_earlier_kernels().
template <class T>
__device__ void prefetch(const T* first, int count) {
  constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
  for (int at = threadIdx.x * kLine; at < count; at += blockDim.x * kLine) prefetch_to_l2(first + at);
}

// Blocks of 256 threads, one thread an item.
inline Grid threads_for(int64_t items) { return {ceil_div(items, 256), 256}; }

// The block's dynamic shared memory, as one struct.
template <class Layout>
__device__ Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Combines `value` over each group of kLanes neighbouring lanes; all of them get the result.
template <int kLanes = 32, class Combine>
__device__ float warp_reduce(float value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

// The same for a group of under 32 lanes, a power of two, while the rest of the warp may be elsewhere.
// `thread` is the number in the block of any thread of the group.
template <class Combine>
__device__ float reduce_lanes(float value, unsigned lanes, unsigned thread, Combine combine) {
  const unsigned mask = ((1U << lanes) - 1) << (thread % 32 & ~(lanes - 1));
  for (unsigned distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(mask, value, distance));
  return value;
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Calls f<T, V>() with the dtype's element type, and V elements to an access: 16 bytes' worth if `wide`.
template <class F>
void dispatch_packed(DType dtype, bool wide, F&& f) {
  dispatch_floating(dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      wide ? f.template operator()<T, kPackSize<T>>() : f.template operator()<T, 1>();
    }
  });
}

}  // namespace ft::detail::gpu
