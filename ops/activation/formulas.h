// Each activation's value and slope, for both devices. R is float or double.
#pragma once

#include "flashtape/core/map.h"
#include "flashtape/core/rows.h"

namespace ft::detail {

template <class R>
struct Exp {
  FT_HOST_DEVICE static R value(R x) { return math::exp(x); }
  FT_HOST_DEVICE static R slope(R x) { return math::exp(x); }
};

template <class R>
struct Log {
  FT_HOST_DEVICE static R value(R x) { return std::log(x); }
  FT_HOST_DEVICE static R slope(R x) { return 1 / x; }
};

template <class R>
struct Sqrt {
  FT_HOST_DEVICE static R value(R x) { return std::sqrt(x); }
  FT_HOST_DEVICE static R slope(R x) { return R(0.5) / std::sqrt(x); }
};

template <class R>
struct Abs {
  FT_HOST_DEVICE static R value(R x) { return std::abs(x); }
  FT_HOST_DEVICE static R slope(R x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }
};

template <class R>
struct Sin {
  FT_HOST_DEVICE static R value(R x) { return std::sin(x); }
  FT_HOST_DEVICE static R slope(R x) { return std::cos(x); }
};

template <class R>
struct Cos {
  FT_HOST_DEVICE static R value(R x) { return std::cos(x); }
  FT_HOST_DEVICE static R slope(R x) { return -std::sin(x); }
};

template <class R>
struct Tanh {
  FT_HOST_DEVICE static R value(R x) { return math::tanh(x); }
  FT_HOST_DEVICE static R slope(R x) { return 1 - value(x) * value(x); }
};

template <class R>
struct Sigmoid {
  FT_HOST_DEVICE static R value(R x) { return math::sigmoid(x); }
  FT_HOST_DEVICE static R slope(R x) { return value(x) * (1 - value(x)); }
};

template <class R>
struct LogSigmoid {
  FT_HOST_DEVICE static R value(R x) { return math::min(x, R{0}) - std::log1p(math::exp(-std::abs(x))); }
  FT_HOST_DEVICE static R slope(R x) { return math::sigmoid(-x); }
};

template <class R>
struct Relu {
  FT_HOST_DEVICE static R value(R x) { return x < 0 ? 0 : x; }
  FT_HOST_DEVICE static R slope(R x) { return x > 0 ? 1 : 0; }
};

template <class R>
struct ReluSquared {
  FT_HOST_DEVICE static R value(R x) { return x < 0 ? 0 : x * x; }
  FT_HOST_DEVICE static R slope(R x) { return x < 0 ? 0 : 2 * x; }
};

template <class R>
struct Silu {
  FT_HOST_DEVICE static R value(R x) { return x * math::sigmoid(x); }
  FT_HOST_DEVICE static R slope(R x) {
    const R s = math::sigmoid(x);
    return s + x * s * (1 - s);
  }
};

// x (1 + tanh u) / 2 with u = sqrt(2/pi) (x + 0.044715 x^3), written as x sigmoid(2u): one exponential.
template <class R>
struct Gelu {
  static constexpr R kLinear = R(1.5957691216057308);
  static constexpr R kCubic = R(1.5957691216057308 * 0.044715);

  FT_HOST_DEVICE static R gate(R x) { return math::sigmoid(x * (kLinear + kCubic * x * x)); }
  FT_HOST_DEVICE static R value(R x) { return x * gate(x); }
  FT_HOST_DEVICE static R slope(R x) {
    const R s = gate(x);
    return s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x);
  }
};

template <class R>
struct GeluErf {
  FT_HOST_DEVICE static R gate(R x) { return (1 + std::erf(x * R(0.7071067811865476))) / 2; }
  FT_HOST_DEVICE static R value(R x) { return x * gate(x); }
  FT_HOST_DEVICE static R slope(R x) { return gate(x) + x * R(0.3989422804014327) * math::exp(-x * x / 2); }
};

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
  return map(Gated<Function>(), gates_of(x), values_of(x));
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

// Mapped over x it is the forward pass; over x and dy, the backward pass.
template <template <class> class Function>
struct Activation {
  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return Function<R>::value(x);
  }
  template <class R>
  FT_HOST_DEVICE R operator()(R x, R dy) const {
    return dy * Function<R>::slope(x);
  }
};

struct Power {
  double exponent;

  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return std::pow(x, R(exponent));
  }
  template <class R>
  FT_HOST_DEVICE R operator()(R x, R dy) const {
    return exponent == 0 ? 0 : dy * R(exponent) * std::pow(x, R(exponent - 1));
  }
};

struct Clamp {
  double low, high;

  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return x < R(low) ? R(low) : x > R(high) ? R(high) : x;
  }
  template <class R>
  FT_HOST_DEVICE R operator()(R x, R dy) const {
    return R(low) < x && x < R(high) ? dy : 0;
  }
};

}  // namespace ft::detail
