#include "flashtape/core/formula.cuh"
#include "flashtape/ops/map/builtin.h"

namespace ft::detail {

template GpuKernels Map<Comparison<Relation::less>, 2>::cuda();
template GpuKernels Map<Comparison<Relation::less_or_equal>, 2>::cuda();
template GpuKernels Map<Comparison<Relation::equal>, 2>::cuda();
template GpuKernels Map<Comparison<Relation::not_equal>, 2>::cuda();
FT_KERNELS_OF(3, Choice);

}  // namespace ft::detail
