#include "flashtape/core/formula.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/arithmetic/formulas.h"

namespace ft::detail {

template GpuKernels Map<Difference, 2>::cuda();
template GpuKernels Map<Affine, 1>::cuda();
template GpuKernels Map<IntegerDivision, 2>::cuda();
FT_KERNELS_OF(2, Product);
FT_KERNELS_OF(2, Quotient);
FT_KERNELS_OF(2, Extremum<true>);
FT_KERNELS_OF(2, Extremum<false>);
FT_INSTANTIATE_FOR_GPU(Rows, AddGated);
FT_INSTANTIATE_FOR_GPU(Rows, AddGatedBackward);

}  // namespace ft::detail
