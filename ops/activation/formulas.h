// Gated activations, for both devices.
#pragma once

#include "flashtape/ops/map/builtin.h"

namespace ft::detail {

template <template <class> class Function>
struct Gated {
  template <class R>
  FT_HOST_DEVICE R operator()(R gate, R up) const {
    return Function<R>::value(gate) * up;
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R gate, R up) const {
    return K == 0 ? d * up * Function<R>::slope(gate) : d * Function<R>::value(gate);
  }
};

// The two halves of x [..., 2 N]: the gates, and the values that they multiply.
inline Tensor gates_of(const Tensor& x) { return x.slice(-1, 0, x.dim(-1) / 2); }
inline Tensor values_of(const Tensor& x) { return x.slice(-1, x.dim(-1) / 2, x.dim(-1)); }

template <template <class> class Function>
Tensor apply_gates(const Tensor& x) {
  return mapped(Gated<Function>(), gates_of(x), values_of(x));
}

template <template <class> class Function>
Tensor gates_backward(const Tensor& x, const Tensor& dy) {
  Tensor dx = empty_in_order_of(x, x.shape(), x.dtype());
  run_loops(compile<3>(Gradients<Gated<Function>>()), dy.shape(),
            std::array{gates_of(dx), values_of(dx), dy, gates_of(x), values_of(x)});
  return dx;
}

}  // namespace ft::detail
