// Gated activations, for both devices.
#pragma once

#include "flashtape/core/rows.h"
#include "flashtape/ops/map/builtin.h"

namespace ft::detail {

template <template <class> class Function>
struct Gated {
  template <class R>
  FT_HOST_DEVICE R operator()(R gate, R up) const {
    return Function<R>::value(gate) * up;
  }
};

// A row of dy gives both halves of a row of dx. The second finds its inputs in cache.
template <template <class> class Function, class T>
struct GatedBackward {
  using Element = T;
  using R = Real<T>;
  const T *x, *dy;
  T* dx;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width, gates = 2 * at, ups = gates + row.width;
    row.map(
        dx + gates, [](int, R gate, R up, R d) { return d * up * Function<R>::slope(gate); }, x + gates,
        x + ups, dy + at);
    row.map(
        dx + ups, [](int, R gate, R d) { return d * Function<R>::value(gate); }, x + gates, dy + at);
  }
};

// The two halves of x [..., 2 N]: the gates, and the values that they multiply.
inline Tensor gates_of(const Tensor& x) { return x.slice(-1, 0, x.dim(-1) / 2); }
inline Tensor values_of(const Tensor& x) { return x.slice(-1, x.dim(-1) / 2, x.dim(-1)); }

template <template <class> class Function>
Tensor apply_gates(const Tensor& x) {
  return mapped(Gated<Function>(), gates_of(x), values_of(x));
}

// Gives dx, from dense x and dy.
template <template <class> class Function>
Tensor gates_backward(const Tensor& x, const Tensor& dy) {
  Tensor dx = Tensor::like(x);
  dispatch_floating(dx.dtype(), [&]<class T>() {
    for_each_row(dy, GatedBackward<Function, T>{x.data<T>(), dy.data<T>(), dx.mutable_data<T>()});
  });
  return dx;
}

}  // namespace ft::detail
