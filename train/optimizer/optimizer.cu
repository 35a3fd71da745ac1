#include "flashtape/core/each.cuh"
#include "flashtape/ops/reduce/sum.cuh"
#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

template void PartialSums<SquareTerm<float>>::cuda() const;
template void Each<StartStep<float>>::cuda() const;
template void Each<StartSpan<float>>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Each, SgdUpdate);
FT_INSTANTIATE_FOR_GPU(Each, MuonMomentum);
FT_INSTANTIATE_FOR_GPU(Each, MuonUpdate);
FT_INSTANTIATE_FOR_GPU(Each, AdamWUpdate);

}  // namespace ft::detail
