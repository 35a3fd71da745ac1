#include "flashtape/core/each.cuh"
#include "flashtape/core/formula.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/loss/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Rows, CrossEntropyForward);
FT_INSTANTIATE_FOR_GPU(Rows, CappedCrossEntropyForward);
FT_INSTANTIATE_FOR_GPU(Rows, CrossEntropyBackward);
FT_INSTANTIATE_FOR_GPU(Rows, ScaleRows);
template void Each<RenumberTargets>::cuda() const;
template GpuKernels Map<SquaredError, 2, Add>::cuda();
template GpuKernels Map<Gradients<SquaredError>, 3>::cuda();
template GpuKernels Map<AtLeastOne, 1>::cuda();

}  // namespace ft::detail
