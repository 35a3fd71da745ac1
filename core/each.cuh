#pragma once

#include "flashtape/core/gpu.cuh"

namespace ft::detail {

template <class Formula>
__global__ void each_kernel(int64_t count, Formula formula) {
  gpu::await_earlier_kernels();
  if (const int64_t i = gpu::global_thread(); i < count) formula(i);
}

template <class Formula>
void Each<Formula>::cuda() const {
  gpu::launch_early(each_kernel<Formula>, gpu::threads_for(count), count, formula);
}

}  // namespace ft::detail
