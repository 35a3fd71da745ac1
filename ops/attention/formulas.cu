#include "flashtape/core/each.cuh"
#include "flashtape/ops/attention/merge.h"
#include "flashtape/ops/attention/rules/dropout_mask.h"
#include "flashtape/ops/attention/rules/rules.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, DropProbabilities);
FT_INSTANTIATE_FOR_GPU(Each, ScoreOffsets);
template void Each<MergeParts<float>>::cuda() const;

}  // namespace ft::detail
