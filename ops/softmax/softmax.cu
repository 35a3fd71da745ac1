#include "flashtape/core/formula.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/map/functions.h"
#include "flashtape/ops/softmax/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Rows, SoftmaxForward);
FT_INSTANTIATE_FOR_GPU(Rows, SoftmaxBackward);
FT_INSTANTIATE_FOR_GPU(Rows, LogSoftmaxForward);
FT_INSTANTIATE_FOR_GPU(Rows, LogSoftmaxBackward);
template GpuKernels Map<AsStatistics, 1, MergeStatistics>::cuda();
template GpuKernels Map<AsStatistics, 2, MergeStatistics>::cuda();
template GpuKernels Map<ScaledExponential, 3>::cuda();
template GpuKernels Map<LogProbability, 3>::cuda();
template GpuKernels Map<Product, 2, Add>::cuda();
template GpuKernels Map<SoftmaxGradient<false>, 3>::cuda();
template GpuKernels Map<SoftmaxGradient<true>, 3>::cuda();

}  // namespace ft::detail
