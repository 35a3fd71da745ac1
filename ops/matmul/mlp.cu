#include "flashtape/ops/matmul/mlp_kernels.h"
#include "flashtape/ops/reduce/sum.cuh"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(PartialSums, GeluGradient);

}  // namespace ft::detail
