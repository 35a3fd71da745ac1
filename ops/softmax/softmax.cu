#include "flashtape/core/rows.cuh"
#include "flashtape/ops/softmax/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Rows, SoftmaxForward);
FT_INSTANTIATE_FOR_GPU(Rows, SoftmaxBackward);
FT_INSTANTIATE_FOR_GPU(Rows, LogSoftmaxForward);
FT_INSTANTIATE_FOR_GPU(Rows, LogSoftmaxBackward);
FT_INSTANTIATE_FOR_GPU(Rows, LogSumExp);

}  // namespace ft::detail
