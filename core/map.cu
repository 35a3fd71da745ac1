#include "flashtape/core/formula.cuh"
#include "flashtape/core/gpu.cuh"
#include "flashtape/core/map_devices.h"

namespace ft::detail {

void PlannedLoops::cuda() const {
  const void* arguments[]{&plan, loops.formula};
  const int64_t blocks = ceil_div(plan.slots, kMapThreads >> plan.group_bits) * plan.parts;
  gpu::launch_with_arguments(real == DType::i32 ? loops.gpu.integers : loops.gpu.floats,
                             {blocks, kMapThreads}, arguments, loops.starts_early,
                             reinterpret_cast<gpu::Launcher*>(loops.gpu.launcher));
}

template GpuKernels Map<Identity, 1>::cuda();
template GpuKernels Map<Identity, 1, Add>::cuda();
template GpuKernels Map<Sum, 2>::cuda();

}  // namespace ft::detail
