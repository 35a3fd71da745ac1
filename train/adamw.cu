#include "flashtape/core/each.cuh"
#include "flashtape/ops/reduce/sum.cuh"
#include "flashtape/train/adamw_formulas.h"

namespace ft::detail {

template void PartialSums<SquareTerm<float>>::cuda() const;
template void Each<AdamWStart<float>>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Each, AdamWUpdate);

}  // namespace ft::detail
