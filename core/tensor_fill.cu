#include "flashtape/core/each.cuh"
#include "flashtape/core/formula.cuh"
#include "flashtape/core/tensor_fill.h"

namespace ft::detail {

template GpuKernels Map<Fill, 0>::cuda();
template void Each<Count>::cuda() const;

}  // namespace ft::detail
