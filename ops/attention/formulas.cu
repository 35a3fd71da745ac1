#include "flashtape/core/each.cuh"
#include "flashtape/ops/attention/merge.h"
#include "flashtape/ops/attention/rules/dropout_mask.h"
#include "flashtape/ops/attention/rules/mask_cells.h"
#include "flashtape/ops/attention/rules/unseen_keys.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Each, DropProbabilities);
FT_INSTANTIATE_FOR_GPU(Each, ScoreOffsets);
template void Each<MergeParts<float>>::cuda() const;
template void Each<ReadExactSums<float>>::cuda() const;
template void Each<SharedBiasGradient<float>>::cuda() const;
template void Each<RelativeEntries>::cuda() const;
template void Each<FlagMaskCells>::cuda() const;
template void Each<ListMaskRuns>::cuda() const;
template void Each<FindSeenKeys>::cuda() const;
template void Each<ZeroUnseenKeys>::cuda() const;

}  // namespace ft::detail
