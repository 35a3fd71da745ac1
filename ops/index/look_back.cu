#include "flashtape/core/each.cuh"
#include "flashtape/ops/index/look_back_formulas.h"

namespace ft::detail {

template void Each<HashPairs>::cuda() const;
template void Each<HashNgrams>::cuda() const;
template void Each<LookBack>::cuda() const;

}  // namespace ft::detail
