#include "flashtape/core/rows.cuh"
#include "flashtape/ops/norm/formulas.h"
#include "flashtape/ops/reduce/sum.cuh"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Rows, NormForward);
FT_INSTANTIATE_FOR_GPU(Rows, NormBackward);
FT_INSTANTIATE_FOR_GPU(PartialSums, NormWeightTerm);

}  // namespace ft::detail
