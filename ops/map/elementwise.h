// Makes an op of an elementwise function (functions.h), with broadcasting and one kernel each way.
#pragma once

#include <array>

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/map/functions.h"

namespace ft::detail {

// The formula's result for these inputs, which broadcast. `op` names the caller in an error.
Tensor elementwise_result(const char* op, const Loops& loops, std::span<const Tensor> inputs, DType dtype);

// Adds the inputs' gradients. `summing` is the same formula as a reduction, for inputs that were broadcast.
// An input that the formula does not read need not have been saved.
void add_elementwise_grads(Backward& pass, const Tensor& dy, const Loops& plain, const Loops& summing);

// The name that an op of `count` inputs saves one of them under.
const char* saved_name(size_t input, size_t count);

// `Compiler` has a function like compile() in core/map.h, whose result converts to Loops.
template <class Compiler, size_t N, class Function>
void add_elementwise_grads(Backward& pass, const Tensor& dy, const Function& function) {
  const Gradients<Function> formula{function};
  using Summing = std::conditional_t<N == 1, void, Add>;
  add_elementwise_grads(pass, dy, Compiler::template compile<N + 1, void>(formula),
                        Compiler::template compile<N + 1, Summing>(formula));
}

// Records function(inputs...), which has this dtype. It saves the inputs whose bits are set in `saved`.
template <class Compiler, class Function, class... Inputs>
Var record_elementwise(const char* op, const Function& function, DType dtype, unsigned saved,
                       const Inputs&... inputs) {
  constexpr size_t N = sizeof...(Inputs);
  const std::array<Tensor, N> values{inputs.value()...};
  const Tensor y = elementwise_result(op, Compiler::template compile<N, void>(function), values, dtype);
  const auto derivative = [function](Backward& pass) {
    add_elementwise_grads<Compiler, N>(pass, pass.output_grad(), function);
  };
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return record(op, {inputs...}, y,
                  {Saved{saved_name(I, N), (saved >> I & 1) != 0 ? values[I] : Tensor()}...}, derivative);
  }
  (std::make_index_sequence<N>());
}

}  // namespace ft::detail
