#include "flashtape/core/each.cuh"
#include "flashtape/ops/compare/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, Compare);
template void Each<Compare<int32_t>>::cuda() const;
template void Each<Compare<bool>>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Each, Choose);
template void Each<Choose<int32_t>>::cuda() const;
template void Each<Choose<bool>>::cuda() const;

}  // namespace ft::detail
