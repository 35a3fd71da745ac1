#pragma once

#include <bit>

#include "flashtape/core/gpu.cuh"
#include "flashtape/core/rows.h"

namespace ft::detail {

// A row belongs to the threads along x: a part of a warp, one warp, or the whole block. Each takes V elements
// at a time. Passes after the first find the row in cache.
template <class T, int V>
struct GpuRow {
  static constexpr bool kStoresBetweenPasses = false;
  int64_t index;
  int width;

  __device__ bool leader() const { return threadIdx.x == 0; }

  template <class F, class... In>
  __device__ float sum(F f, const In*... in) const {
    return reduce(gpu::Plus(), 0.F, f, in...);
  }

  template <class F, class... In>
  __device__ float max(F f, const In*... in) const {
    return reduce(gpu::Max(), -kInfinity<float>, f, in...);
  }

  template <class Out, class F, class... In>
  __device__ void map(Out* out, F f, const In*... in) const {
    const auto put = [&](int j, const Pack<float, V>& values) {
      Pack<Out, V> result;
      gpu::unrolled<V>([&](int i) { result.at[i] = narrow<Out>(values.at[i]); });
      store(out + j, result);
    };
    each(put, f, in...);
  }

 private:
  template <class F, class... Packs>
  __device__ static Pack<float, V> apply(int j, F f, const Packs&... packs) {
    Pack<float, V> values;
    gpu::unrolled<V>([&](int i) { values.at[i] = f(j + i, widen(packs.at[i])...); });
    return values;
  }

  // Calls take(j, values) for the thread's elements. Single ones are loaded four at a time.
  template <class Take, class F, class... In>
  __device__ void each(Take take, F f, const In*... in) const {
    constexpr int kAtOnce = V == 1 ? 4 : 1;
    const int step = blockDim.x * V;
#pragma unroll(V == 1 ? 1 : 3)
    for (int j = threadIdx.x * V; j < width; j += kAtOnce * step) {
      const auto exists = [&](int n) { return n == 0 || j + n * step < width; };
      Pack<float, V> values[kAtOnce];
      gpu::unrolled<kAtOnce>([&](int n) {
        const int at = exists(n) ? j + n * step : j;
        values[n] = apply(at, f, load<V>(in + at)...);
      });
      gpu::unrolled<kAtOnce>([&](int n) {
        if (exists(n)) take(j + n * step, values[n]);
      });
    }
  }

  template <class Combine, class F, class... In>
  __device__ float reduce(Combine combine, float identity, F f, const In*... in) const {
    float total = identity;
    const auto add = [&](int, const Pack<float, V>& values) {
      gpu::unrolled<V>([&](int i) { total = combine(total, values.at[i]); });
    };
    each(add, f, in...);
    if (blockDim.x < 32) return gpu::reduce_lanes(total, blockDim.x, threadIdx.y * blockDim.x, combine);
    total = gpu::warp_reduce(total, combine);
    if (blockDim.x == 32) return total;
    __shared__ float of_warp[32];
    const unsigned lane = threadIdx.x % 32;
    __syncthreads();  // the last reduction has been read
    if (lane == 0) of_warp[threadIdx.x / 32] = total;
    __syncthreads();
    return gpu::warp_reduce(lane < blockDim.x / 32 ? of_warp[lane] : identity, combine);
  }
};

constexpr int kFewRows = 32;  // as in generation

template <int V, class Formula>
__global__ void __launch_bounds__(1024) rows_kernel(int64_t count, int width, Formula formula) {
  // A norm's weights come from memory, unless the block of an earlier row has brought them into the cache.
  if constexpr (requires { formula.weight; }) {
    if (count <= kFewRows) gpu::prefetch(formula.weight, width);
  }
  gpu::await_earlier_kernels();
  const int64_t index = int64_t{gpu::block_from_last()} * blockDim.y + threadIdx.y;
  if (index < count) formula(GpuRow<typename Formula::Element, V>{index, width});
}

// Most rows are unused, and starting a block for each few would take longer than the work. So a warp looks at
// the flags of `looks` rows, which lie far apart because used rows come in crowds, and takes the used ones in
// turn.
template <int V, class Formula>
__global__ void __launch_bounds__(128) used_rows_kernel(Rows<Formula> rows, int looks) {
  gpu::await_earlier_kernels();
  const int64_t first = int64_t{blockIdx.x} * blockDim.y + threadIdx.y,
                step = int64_t{gridDim.x} * blockDim.y;
  const int64_t own = first + threadIdx.x * step;
  const bool is_used =
      threadIdx.x < looks && own < rows.count && (rows.is_used == nullptr || rows.is_used[own] != 0);
  for (unsigned left = __ballot_sync(~0U, is_used); left != 0; left &= left - 1)
    rows.formula(GpuRow<typename Formula::Element, V>{first + (__ffs(left) - 1) * step, rows.width});
}

template <class Formula>
void Rows<Formula>::cuda() const {
  constexpr int kWide = kPackSize<typename Formula::Element>;
  if constexpr (requires { Formula::kTakesFlags; }) {
    const int looks = int(std::clamp<int64_t>(count / 16384, 1, 32));
    gpu::launch_early(width % kWide == 0 ? used_rows_kernel<kWide, Formula> : used_rows_kernel<1, Formula>,
                      {ceil_div(count, 4 * looks), dim3(32, 4)}, *this, looks);
  } else {
    // A short row gets so few lanes that each has about three accesses in flight.
    const unsigned accesses = width % kWide == 0 ? width / kWide : ceil_div(width, 3);
    const unsigned lanes = std::clamp(std::bit_ceil(ceil_div(accesses, 3)), 2U, 32U);
    // The longest rows get a multiprocessor each, so that the caches can hold them between passes.
    dim3 threads = width <= 2048 ? dim3(lanes, 128 / lanes)
                                 : dim3(width <= 2048 * kWide   ? 256
                                        : width <= 4096 * kWide ? 512
                                                                : 1024);
    // A few rows take as long as their threads' chains of loads, so each thread gets one.
    if (count <= kFewRows || (count <= 1024 && 512 <= width && width <= 2048))
      threads = std::clamp(round_up(ceil_div(width, kWide), 32), 32, 512);
    gpu::launch_early(width % kWide == 0 ? rows_kernel<kWide, Formula> : rows_kernel<1, Formula>,
                      {ceil_div(count, threads.y), threads}, count, width, formula);
  }
}

}  // namespace ft::detail
