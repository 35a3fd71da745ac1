// Elementwise kernels and reductions, with any strides, dtypes and broadcasting. formula.h says what a
// formula is. A .cu file must instantiate Map<...>::cuda() for each one that is used here.
#pragma once

#include <array>

#include "flashtape/core/formula.h"
#include "flashtape/core/kernel.h"

namespace ft::detail {

template <size_t N, class Combine = void, class Formula>
Loops compile(const Formula& formula) {
  Loops loops = Map<Formula, N, Combine>::cpu();
  if constexpr (kBuiltWithCuda) loops.gpu = Map<Formula, N, Combine>::cuda();
  loops.formula = &formula, loops.starts_early = true;
  return loops;
}

// out = formula(inputs...).
template <class Formula, class... Inputs>
Tensor map_into(const Tensor& out, const Formula& formula, const Inputs&... inputs) {
  run_loops(compile<sizeof...(Inputs)>(formula), out.shape(),
            std::array<Tensor, 1 + sizeof...(Inputs)>{out, inputs...});
  return out;
}

// Into a new tensor that is like the first input, also in the order of its dimensions.
template <class Formula, class... Inputs>
Tensor mapped(const Formula& formula, const Tensor& first, const Inputs&... others) {
  return map_into(empty_in_order_of(first, first.shape(), first.dtype()), formula, first, others...);
}

// Combines formula(inputs...) along the dimensions of `shape` in which the outputs are broadcast.
template <class Combine = Add, class Formula, class... Inputs>
void reduce_into(std::initializer_list<Tensor> outputs, const Shape& shape, const Formula& formula,
                 const Inputs&... inputs) {
  std::vector<Tensor> operands(outputs);
  (operands.push_back(inputs), ...);
  run_loops(compile<sizeof...(Inputs), Combine>(formula), shape, operands);
}

// Copies `from`, broadcast and converted. The two must not overlap.
void convert(const Tensor& to, const Tensor& from);

struct Identity {
  static constexpr bool kTakesIntegers = true;

  template <class R, class... More>
  FT_HOST_DEVICE Values<R, 1 + sizeof...(More)> operator()(R x, More... more) const {
    return {{x, more...}};
  }
};

inline constexpr Identity kIdentity;

// x, or on the GPU a copy that lies in memory as `model` does, if a kernel would otherwise read across its
// rows.
Tensor in_order_of(const Tensor& model, const Tensor& x);

// Chooses how the GPU's threads divide the walk, so that `wanted`, a bit for each operand, can be moved in
// runs if all of those allow it. Otherwise it may bring another dimension to the front.
void form_teams(Plan& plan, unsigned wanted);

}  // namespace ft::detail
