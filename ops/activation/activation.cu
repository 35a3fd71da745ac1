#include "flashtape/core/map.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/activation/formulas.h"

#define FT_ACTIVATION(Function)                             \
  template void Map<Activation<Function>, 1>::cuda() const; \
  template void Map<Activation<Function>, 2>::cuda() const

namespace ft::detail {

FT_ACTIVATION(Exp);
FT_ACTIVATION(Log);
FT_ACTIVATION(Sqrt);
FT_ACTIVATION(Tanh);
FT_ACTIVATION(Sigmoid);
FT_ACTIVATION(Relu);
FT_ACTIVATION(Silu);
FT_ACTIVATION(Gelu);
FT_ACTIVATION(GeluErf);
template void Map<GatedSilu, 2>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Rows, GatedSiluBackward);

}  // namespace ft::detail
