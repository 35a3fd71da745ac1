#include "flashtape/core/formula.cuh"
#include "flashtape/ops/matmul/mlp_kernels.h"

namespace ft::detail {

template GpuKernels Map<GeluGradient, 2, Add>::cuda();

}  // namespace ft::detail
