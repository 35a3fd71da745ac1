// ft::map, which makes an op of an elementwise formula of your own.
#pragma once

#include "flashtape/ops/map/elementwise.h"
#include "flashtape/ops/map/term.h"

#ifdef __CUDACC__
#include "flashtape/core/formula.cuh"
#endif

namespace ft {
namespace detail {

// Throws unless the inputs suit ft::map, and returns its result's dtype.
DType checked_map_dtype(const std::vector<Var>& inputs, bool has_gpu_kernels);

// Runs and records a formula on the CPU, or in a dry run.
Var record_steps(const Steps& steps, const std::vector<Var>& inputs, DType dtype);

struct KernelCompiler {
  template <size_t N, class Combine, class Formula>
  static Loops compile(const Formula& formula) {
    using Kernels = Map<Formula, N, Combine>;
    return {&formula,
            N,
            Kernels::kOutputs,
            {},
            {},
            {},
            std::is_void_v<Combine> ? nullptr : Add::of_partials,
            Kernels::cuda()};
  }
};

#ifdef __CUDACC__
constexpr bool kCompiledByNvcc = true;
#else
constexpr bool kCompiledByNvcc = false;
#endif

}  // namespace detail

// Applies `formula` to each element of up to six inputs, which broadcast as in NumPy:
//   map([](auto x, auto scale) { return x * sigmoid(1.7 * x) * (1 + scale); }, x, scale)
// The forward pass is one kernel, and so is the backward pass, whose derivatives are found for you. Both
// compute in f32 (or f64) and round once. Saves the inputs. On the CPU, a part that reads only small
// inputs becomes an op of its own, whose result is saved too.
//
// The formula is a generic lambda. It may use arithmetic, plain numbers, and the elementwise ops that term.h
// lists, without `ft::` or `std::` before them. It is called once, so it cannot branch on its inputs: use
// where(). The floating inputs share a dtype, which is the result's. Any bool or i32 input is converted, and
// has no gradient. Inputs on the GPU need nvcc to compile the calling file. Otherwise this throws. kIsNvcc
// keeps apart what nvcc and another compiler make of one call.
template <bool kIsNvcc = detail::kCompiledByNvcc, class Formula, class... Inputs>
Var map(const Formula& formula, const Inputs&... inputs) {
  static_assert(1 <= sizeof...(Inputs) && sizeof...(Inputs) <= detail::kMaxOutputs,
                "map takes one to six inputs.");
  static_assert((std::is_convertible_v<Inputs, Var> && ...),
                "The inputs of map are Vars or Tensors. Let the formula capture plain numbers.");
  const DType dtype = detail::checked_map_dtype({inputs...}, kIsNvcc);
  const auto function = [&]<size_t... I>(std::index_sequence<I...>) {
    return detail::function_of(formula(terms::Term<detail::FormulaInput<I>>()...));
  }
  (std::index_sequence_for<Inputs...>());
  if constexpr (kIsNvcc) {
    if (((inputs.device() == Device::cuda) && ...))
      return detail::record_elementwise<detail::KernelCompiler>("map", function, dtype, ~0U, Var(inputs)...);
  }
  detail::Steps steps(sizeof...(Inputs));
  steps.finish({function.add_to(steps)});
  return detail::record_steps(steps, {inputs...}, dtype);
}

}  // namespace ft
