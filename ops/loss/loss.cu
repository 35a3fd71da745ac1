#include "flashtape/core/rows.cuh"
#include "flashtape/ops/loss/formulas.h"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(Rows, CrossEntropyForward);
FT_INSTANTIATE_FOR_GPU(Rows, CrossEntropyBackward);

}  // namespace ft::detail
