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

// A user's file may be compiled with any options. These give its loops the ones that they need to vectorise.
#if defined(__GNUC__) && !defined(__clang__)
#define FT_VECTORISED gnu::optimize("O3", "no-trapping-math", "fp-contract=fast")
#else
#define FT_VECTORISED
#endif

template <class Formula, size_t N, class Combine>
struct UsersLoop {
  using Shape = Map<Formula, N, Combine>;

  template <class R>
  [[FT_VECTORISED]] static void run(const void* formula, const Patch<R>& patch) {
#if defined(__x86_64__) && !defined(__AVX2__)
    if (std::is_same_v<R, float> && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      return run_with_avx2(formula, reinterpret_cast<const Patch<float>&>(patch));
#endif
    run_patch<Formula, Combine>(formula, patch, typename Shape::Inputs(), typename Shape::Outputs());
  }

#ifdef __x86_64__
  [[gnu::target("avx2,fma"), FT_VECTORISED]] static void run_with_avx2(const void* formula,
                                                                       const Patch<float>& patch) {
    run_patch<Formula, Combine>(formula, patch, typename Shape::Inputs(), typename Shape::Outputs());
  }
#endif
};
#undef FT_VECTORISED

// The parameter keeps apart what nvcc and another compiler make of one formula.
template <bool kIsNvcc>
struct UsersCompiler {
  template <size_t N, class Combine, class Formula>
  static Loops compile(const Formula& formula) {
    Loops loops = Map<Formula, N, Combine>::template cpu<UsersLoop<Formula, N, Combine>>(formula);
    if constexpr (kIsNvcc) loops.gpu = Map<Formula, N, Combine>::cuda();
    return loops;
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
// compute in f32 (or f64) and round once. Saves the inputs.
//
// The formula is a generic lambda. It may use arithmetic, plain numbers, and the elementwise ops that term.h
// lists, without `ft::` before them. It is called once, so it cannot branch on its inputs: use where().
// The floating inputs share a dtype, which is the result's. Any bool or i32 input counts as a constant
// number. Inputs on the GPU need nvcc to compile the calling file. Otherwise this throws.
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
  return detail::record_elementwise<detail::UsersCompiler<kIsNvcc>>("map", function, dtype, ~0U,
                                                                    Var(inputs)...);
}

}  // namespace ft
