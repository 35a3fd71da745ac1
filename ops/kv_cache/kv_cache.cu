#include "flashtape/core/each.cuh"
#include "flashtape/ops/kv_cache/pages.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, MoveTokens);

}  // namespace ft::detail
