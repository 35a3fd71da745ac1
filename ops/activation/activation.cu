#include "flashtape/core/formula.cuh"
#include "flashtape/ops/activation/formulas.h"

namespace ft::detail {

FT_KERNELS_OF_ONE(Activation<Exp>);
FT_KERNELS_OF_ONE(Activation<Log>);
FT_KERNELS_OF_ONE(Activation<Sqrt>);
FT_KERNELS_OF_ONE(Activation<Abs>);
FT_KERNELS_OF_ONE(Activation<Sin>);
FT_KERNELS_OF_ONE(Activation<Cos>);
FT_KERNELS_OF_ONE(Activation<Tanh>);
FT_KERNELS_OF_ONE(Activation<Sigmoid>);
FT_KERNELS_OF_ONE(Activation<LogSigmoid>);
FT_KERNELS_OF_ONE(Activation<Relu>);
FT_KERNELS_OF_ONE(Activation<ReluSquared>);
FT_KERNELS_OF_ONE(Activation<Silu>);
FT_KERNELS_OF_ONE(Activation<Gelu>);
FT_KERNELS_OF_ONE(Activation<GeluErf>);
FT_KERNELS_OF_ONE(Power);
FT_KERNELS_OF_ONE(Clamp);

template GpuKernels Map<Gated<Silu>, 2>::cuda();
template GpuKernels Map<Gated<Gelu>, 2>::cuda();
template GpuKernels Map<Gradients<Gated<Silu>>, 3>::cuda();
template GpuKernels Map<Gradients<Gated<Gelu>>, 3>::cuda();

}  // namespace ft::detail
