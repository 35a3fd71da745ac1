#include "flashtape/core/each.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/index/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, GatherElements);
FT_INSTANTIATE_FOR_GPU(Each, ScatterElements);
template void Each<CheckIndices>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Rows, LargestOfRow);

}  // namespace ft::detail
