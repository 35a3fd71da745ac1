#include "flashtape/core/each.cuh"
#include "flashtape/ops/attention/dropout_mask.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, DropProbabilities);

}  // namespace ft::detail
