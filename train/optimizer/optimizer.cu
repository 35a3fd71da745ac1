#include "flashtape/core/each.cuh"
#include "flashtape/core/formula.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

template GpuKernels Map<Square, 1, Add>::cuda();
FT_INSTANTIATE_FOR_GPU(Each, ScaleOneToNorm);
FT_INSTANTIATE_FOR_GPU(Each, ScaleEightToNorm);
FT_INSTANTIATE_FOR_GPU(Rows, SparseRmsUpdate);
template void Rows<SquaresOfRows<float>>::cuda() const;
template GpuKernels Map<Interpolate, 2>::cuda();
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

}  // namespace ft::detail
