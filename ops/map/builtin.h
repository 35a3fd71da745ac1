// Makes the library's own ops of elementwise functions.
#pragma once

#include "flashtape/core/map.h"
#include "flashtape/ops/map/elementwise.h"

namespace ft::detail {

struct LibraryCompiler {
  template <size_t N, class Combine, class Formula>
  static Loops compile(const Formula& formula) {
    return detail::compile<N, Combine>(formula);
  }
};

// The result of a formula, with no tape.
template <class Formula, class... Inputs>
Tensor broadcast_map(const char* op, const Formula& formula, DType dtype, const Inputs&... inputs) {
  return elementwise_result(op, compile<sizeof...(Inputs)>(formula), std::array{inputs.value()...}, dtype);
}

}  // namespace ft::detail

// In a .cu file: the kernels of a function of one argument, and of one of N.
#define FT_KERNELS_OF_ONE(Function)             \
  template GpuKernels Map<Function, 1>::cuda(); \
  template GpuKernels Map<Gradients<Function>, 2>::cuda()
#define FT_KERNELS_OF(N, Function)                             \
  template GpuKernels Map<Function, N>::cuda();                \
  template GpuKernels Map<Gradients<Function>, N + 1>::cuda(); \
  template GpuKernels Map<Gradients<Function>, N + 1, Add>::cuda()
