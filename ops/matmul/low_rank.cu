#include "flashtape/core/each.cuh"
#include "flashtape/ops/matmul/low_rank.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, SpreadIntoBlocks);
FT_INSTANTIATE_FOR_GPU(Each, GatherFromBlocks);

}  // namespace ft::detail
