#include "flashtape/core/each.cuh"
#include "flashtape/ops/rotary/formulas.h"

namespace ft::detail {

template void Each<RotaryTable<float>>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Each, RotateOne);
FT_INSTANTIATE_FOR_GPU(Each, RotateEight);

}  // namespace ft::detail
