#include <bit>

#include "flashtape/core/formula.cuh"
#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/reduce/formulas.h"

namespace ft::detail {
namespace {

struct ScanShape {
  int64_t outer, length, inner, run, parts;
  bool reversed;
  int lanes;  // that share a part: a power of two up to 32, and 1 unless the part is contiguous
};

template <class T, class R>
__global__ void __launch_bounds__(256) scan_kernel(ScanShape s, const T* x, const R* carries, T* y) {
  constexpr int kInFlight = 8;
  gpu::await_earlier_kernels();
  const int lane = threadIdx.x & (s.lanes - 1);
  const int64_t task = gpu::global_thread() / s.lanes, column = task % s.inner;
  const int64_t part = task / s.inner % s.parts, outer = task / s.inner / s.parts;
  if (outer >= s.outer) return;
  const unsigned mask = (s.lanes == 32 ? ~0U : (1U << s.lanes) - 1) << (threadIdx.x % 32 - lane);
  const int64_t step = s.reversed ? -s.inner : s.inner;
  const int64_t origin = (outer * s.length + (s.reversed ? s.length - 1 : 0)) * s.inner + column;
  const int64_t earlier = s.reversed ? s.parts - 1 - part : part - 1;
  R carry = part == 0 ? 0 : carries[(outer * (s.parts - 1) + earlier) * s.inner + column];
  const int64_t end = math::min(s.length, (part + 1) * s.run);
  for (int64_t first = part * s.run; first < end; first += kInFlight * s.lanes) {
    const int64_t at = origin + (first + lane) * step, stride = s.lanes * step;
    const int left = int(math::min<int64_t>(end - first, kInFlight * s.lanes)) - lane;
    T loaded[kInFlight];
    gpu::unrolled<kInFlight>([&](int i) { loaded[i] = i * s.lanes < left ? x[at + i * stride] : T{}; });
    R sums[kInFlight];
    gpu::unrolled<kInFlight>([&](int i) { sums[i] = widen(loaded[i]); });
    for (int distance = 1; distance < s.lanes; distance *= 2) {
      gpu::unrolled<kInFlight>([&](int i) {
        const R before = __shfl_up_sync(mask, sums[i], distance, s.lanes);
        if (lane >= distance) sums[i] += before;
      });
    }
    R so_far = 0;  // It is added to the carry once, which keeps the rounding error small.
    gpu::unrolled<kInFlight>([&](int i) {
      if (i * s.lanes < left) y[at + i * stride] = narrow<T>(carry + (so_far + sums[i]));
      so_far += s.lanes == 1 ? sums[i] : __shfl_sync(mask, sums[i], s.lanes - 1, s.lanes);
    });
    carry += so_far;
  }
}

}  // namespace

void Scan::cuda() const {
  const int64_t length = x.dim(1), inner = x.dim(2);
  const int lanes = inner > 1 ? 1 : int(std::min<uint64_t>(32, std::bit_ceil<uint64_t>(ceil_div(length, 8))));
  const ScanShape shape{x.dim(0), length, inner, run, ceil_div(length, run), reversed, lanes};
  dispatch(x.dtype(), [&]<class T>() {
    if constexpr (!std::is_same_v<T, double> && !std::is_same_v<T, bool>) {
      using R = decltype(widen(T{}));
      gpu::launch_early(scan_kernel<T, R>, gpu::threads_for(shape.outer * shape.parts * inner * lanes), shape,
                        x.data<T>(), carries.defined() ? carries.data<R>() : nullptr, y.mutable_data<T>());
    }
  });
}

template GpuKernels Map<WithPosition, 2, Best<true>>::cuda();
template GpuKernels Map<WithPosition, 2, Best<false>>::cuda();
template GpuKernels Map<Identity, 2, Best<true>>::cuda();
template GpuKernels Map<Identity, 2, Best<false>>::cuda();

}  // namespace ft::detail
