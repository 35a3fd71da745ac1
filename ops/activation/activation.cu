#include "flashtape/core/map.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/activation/formulas.h"

#define FT_BOTH_PASSES(Formula)                \
  template void Map<Formula, 1>::cuda() const; \
  template void Map<Formula, 2>::cuda() const

namespace ft::detail {

FT_BOTH_PASSES(Activation<Exp>);
FT_BOTH_PASSES(Activation<Log>);
FT_BOTH_PASSES(Activation<Sqrt>);
FT_BOTH_PASSES(Activation<Abs>);
FT_BOTH_PASSES(Activation<Sin>);
FT_BOTH_PASSES(Activation<Cos>);
FT_BOTH_PASSES(Activation<Tanh>);
FT_BOTH_PASSES(Activation<Sigmoid>);
FT_BOTH_PASSES(Activation<LogSigmoid>);
FT_BOTH_PASSES(Activation<Relu>);
FT_BOTH_PASSES(Activation<ReluSquared>);
FT_BOTH_PASSES(Activation<Silu>);
FT_BOTH_PASSES(Activation<Gelu>);
FT_BOTH_PASSES(Activation<GeluErf>);
FT_BOTH_PASSES(Power);
FT_BOTH_PASSES(Clamp);

template <class T>
using SwigluBackward = GatedBackward<Silu, T>;
template <class T>
using GegluBackward = GatedBackward<Gelu, T>;
template void Map<Gated<Silu>, 2>::cuda() const;
template void Map<Gated<Gelu>, 2>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Rows, SwigluBackward);
FT_INSTANTIATE_FOR_GPU(Rows, GegluBackward);

}  // namespace ft::detail
