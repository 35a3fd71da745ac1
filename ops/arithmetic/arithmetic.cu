#include "flashtape/core/map.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/arithmetic/formulas.h"

namespace ft::detail {

template void Map<Difference, 2>::cuda() const;
template void Map<Product, 2>::cuda() const;
template void Map<Quotient, 2>::cuda() const;
template void Map<Affine, 1>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Rows, AddGated);
FT_INSTANTIATE_FOR_GPU(Rows, AddGatedBackward);

}  // namespace ft::detail
