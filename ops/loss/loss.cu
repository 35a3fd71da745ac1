#include "flashtape/core/each.cuh"
#include "flashtape/core/map.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/loss/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Rows, CrossEntropyForward);
FT_INSTANTIATE_FOR_GPU(Rows, CappedCrossEntropyForward);
FT_INSTANTIATE_FOR_GPU(Rows, CrossEntropyBackward);
FT_INSTANTIATE_FOR_GPU(Rows, ScaleRows);
template void Each<RenumberTargets>::cuda() const;
template void Map<AtLeastOne, 1>::cuda() const;

}  // namespace ft::detail
