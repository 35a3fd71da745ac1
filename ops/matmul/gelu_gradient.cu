#include "flashtape/ops/matmul/gelu_gradient.h"
#include "flashtape/ops/reduce/sum.cuh"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(PartialSums, GeluGradient);

}  // namespace ft::detail
