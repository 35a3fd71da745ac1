#include "flashtape/core/each.cuh"
#include "flashtape/ops/dropout/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, DropElements);

}  // namespace ft::detail
