// The elementwise functions and their derivatives, for both devices. Each serves as an op of its own and
// within ft::map. A function is a formula (core/formula.h) that also has
//   R gradient<K>(R d, R arguments...)
// which is d times its slope by argument K.
#pragma once

#include "flashtape/core/formula.h"

namespace ft::detail {

// For a function of one argument, it is enough to give the value and the slope. Activation does the rest.
template <class R>
struct Exp {
  FT_HOST_DEVICE static R value(R x) { return math::exp(x); }
  FT_HOST_DEVICE static R slope(R x) { return math::exp(x); }
};

template <class R>
struct Log {
  FT_HOST_DEVICE static R value(R x) { return math::log(x); }
  FT_HOST_DEVICE static R slope(R x) { return 1 / x; }
};

template <class R>
struct Sqrt {
  FT_HOST_DEVICE static R value(R x) { return math::sqrt(x); }
  FT_HOST_DEVICE static R slope(R x) { return R(0.5) / math::sqrt(x); }
};

template <class R>
struct Abs {
  FT_HOST_DEVICE static R value(R x) { return math::abs(x); }
  FT_HOST_DEVICE static R slope(R x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }
};

template <class R>
struct Sin {
  FT_HOST_DEVICE static R value(R x) { return math::sin(x); }
  FT_HOST_DEVICE static R slope(R x) { return math::cos(x); }
};

template <class R>
struct Cos {
  FT_HOST_DEVICE static R value(R x) { return math::cos(x); }
  FT_HOST_DEVICE static R slope(R x) { return -math::sin(x); }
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
  FT_HOST_DEVICE static R value(R x) { return math::min(x, R{0}) - math::log1p(math::exp(-math::abs(x))); }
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
  FT_HOST_DEVICE static R value(R x) { return x * math::normal_cdf(x); }
  FT_HOST_DEVICE static R slope(R x) {
    return math::normal_cdf(x) + x * R(0.3989422804014327) * math::exp(-x * x / 2);
  }
};

template <template <class> class Function>
struct Activation {
  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return Function<R>::value(x);
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R x) const {
    return d * Function<R>::slope(x);
  }
};

// A number from the host, which the GPU reads without converting it.
struct Number {
  explicit Number(double number) : exact(number), rounded(static_cast<float>(number)) {}

  template <class R>
  FT_HOST_DEVICE R as() const {
    return std::is_same_v<R, float> ? static_cast<R>(rounded) : static_cast<R>(exact);
  }

  bool operator==(const Number&) const = default;

  double exact;
  float rounded;
};

// x^exponent. Small multiples of a half, which are the usual exponents, need no logarithm.
struct Raise {
  explicit Raise(double power) : exponent(power) {
    if (const double twice = std::abs(2 * power); twice < 16 && twice == std::floor(twice))
      halves = static_cast<int>(twice);
  }

  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    if (halves < 0) return math::pow(x, exponent.as<R>());
    const R square = x * x;
    const R y = ((halves & 1) != 0 ? math::sqrt(x) : 1) * ((halves & 2) != 0 ? x : 1) *
                ((halves & 4) != 0 ? square : 1) * ((halves & 8) != 0 ? square * square : 1);
    return exponent.rounded < 0 ? 1 / y : y;
  }

  bool operator==(const Raise&) const = default;

  Number exponent;
  int halves = -1;
};

struct Power : Raise {
  explicit Power(double power) : Raise(power), one_less(power == 0 ? 0 : power - 1) {}

  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R x) const {
    return d * exponent.as<R>() * one_less(x);
  }

  Raise one_less;
};

struct Clamp {
  Clamp(double lowest, double highest) : low(lowest), high(highest) {
    require(lowest <= highest, "clamp: expected low <= high, got ", lowest, " and ", highest);
  }

  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return x < low.as<R>() ? low.as<R>() : x > high.as<R>() ? high.as<R>() : x;
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R x) const {
    return (low.as<R>() < x) & (x < high.as<R>()) ? d : 0;
  }

  bool operator==(const Clamp&) const = default;

  Number low, high;
};

struct Addition : Sum {
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R /*a*/, R /*b*/) const {
    return d;
  }
};

struct Difference {
  static constexpr bool kTakesIntegers = true;

  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return static_cast<R>(wrapping(a) - wrapping(b));
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R /*a*/, R /*b*/) const {
    return K == 0 ? d : -d;
  }
};

struct Product {
  static constexpr bool kTakesIntegers = true;

  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return static_cast<R>(wrapping(a) * wrapping(b));
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R a, R b) const {
    return d * (K == 0 ? b : a);
  }
};

struct Quotient {
  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return a / b;
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R a, R b) const {
    return K == 0 ? d / b : -(d / b) * (a / b);
  }
};

// The maximum or the minimum. NaN wins, and in a tie each side gets half of the gradient.
template <bool kLarger>
struct Extremum {
  static constexpr bool kTakesIntegers = true;

  template <class R>
  FT_HOST_DEVICE static bool beats(R a, R b) {
    return kLarger ? a > b : a < b;
  }
  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return beats(a, b) | math::is_nan(a) ? a : b;
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R a, R b) const {
    return (K == 0 ? beats(b, a) : beats(a, b)) ? 0 : a == b ? d / 2 : d;
  }
};

enum class Relation : uint8_t { less, less_or_equal, equal, not_equal };

// Gives 1 or 0.
template <Relation kRelation>
struct Comparison {
  static constexpr bool kTakesIntegers = true;

  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    if constexpr (kRelation == Relation::less) return a < b ? 1 : 0;
    if constexpr (kRelation == Relation::less_or_equal) return a <= b ? 1 : 0;
    return (a == b) == (kRelation == Relation::equal) ? 1 : 0;
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R /*d*/, R /*a*/, R /*b*/) const {
    return 0;
  }
};

struct Choice {
  static constexpr bool kTakesIntegers = true;

  template <class R>
  FT_HOST_DEVICE R operator()(R condition, R a, R b) const {
    return condition != 0 ? a : b;
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R condition, R /*a*/, R /*b*/) const {
    return K != 0 && (K == 1) == (condition != 0) ? d : 0;
  }
};

// The functions that a formula of ft::map can call, but for pow, clamp and where: X(name, type).
// clang-format off
#define FT_FUNCTIONS_OF_ONE(X)                                                                              \
  X(exp, Exp) X(log, Log) X(sqrt, Sqrt) X(abs, Abs) X(sin, Sin) X(cos, Cos) X(tanh, Tanh)                   \
  X(sigmoid, Sigmoid) X(log_sigmoid, LogSigmoid) X(relu, Relu) X(relu_squared, ReluSquared) X(silu, Silu)   \
  X(gelu, Gelu) X(gelu_erf, GeluErf)
#define FT_FUNCTIONS_OF_TWO(X)                                                                              \
  X(operator+, Addition) X(operator-, Difference) X(operator*, Product) X(operator/, Quotient)              \
  X(maximum, Extremum<true>) X(minimum, Extremum<false>) X(operator<, Comparison<detail::Relation::less>)   \
  X(operator<=, Comparison<detail::Relation::less_or_equal>) X(equal, Comparison<detail::Relation::equal>)  \
  X(not_equal, Comparison<detail::Relation::not_equal>)
// clang-format on

// The formula of a function's backward pass: from dy and the arguments to the gradient of each.
template <class Function>
struct Gradients {
  Function function;

  template <class R, class... Arguments>
  FT_HOST_DEVICE auto operator()(R dy, Arguments... x) const {
    return each(std::index_sequence_for<Arguments...>(), dy, x...);
  }

  template <size_t... K, class R, class... Arguments>
  FT_HOST_DEVICE Values<R, sizeof...(K)> each(std::index_sequence<K...> /*inputs*/, R dy,
                                              Arguments... x) const {
    return {{function.template gradient<K>(dy, x...)...}};
  }
};

}  // namespace ft::detail
