#include "flashtape/core/each.cuh"
#include "flashtape/ops/reduce/sum.cuh"
#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(PartialSums, SquareTerm);
FT_INSTANTIATE_FOR_GPU(Each, ScaleOneToNorm);
FT_INSTANTIATE_FOR_GPU(Each, ScaleEightToNorm);
template void Each<StartStep<float>>::cuda() const;
template void Each<StartSpan<float>>::cuda() const;

#define FT_RULE_FORMULA(Formula)                                      \
  template void Each<UnlessSkipped<Formula<float>>>::cuda() const;    \
  template void Each<UnlessSkipped<Formula<BFloat16>>>::cuda() const; \
  template void Each<UnlessSkipped<Formula<Float16>>>::cuda() const

FT_RULE_FORMULA(AdamWUpdate);
FT_RULE_FORMULA(MuonMomentum);
FT_RULE_FORMULA(MuonUpdate);
FT_RULE_FORMULA(SgdUpdate);
FT_RULE_FORMULA(SparseRmsUpdate);

}  // namespace ft::detail
