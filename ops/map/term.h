// Term, the type that a formula for ft::map computes with. An operation on terms computes nothing: the type
// of its result records it. So one call of the formula gives a type that both devices' kernels are compiled
// from. nvcc could not compile a kernel from the generic lambda itself.
#pragma once

#include "flashtape/ops/compare/compare.h"
#include "flashtape/ops/map/functions.h"

// The operations on terms are found through their arguments' type. They are no overloads in `ft`, so that an
// op can still be passed by its name, as in checkpoint(ft::gelu, x).
namespace ft::terms {

// `Function` is a function of all of the formula's inputs, as functions.h describes one.
template <class Function>
struct Term {
  Function function;

  explicit operator bool() const {
    static_assert(sizeof(Function) == 0,
                  "A formula cannot branch on its inputs. Write where(condition, a, b).");
    return false;
  }
  template <class T>
  requires std::is_same_v<T, Var> || std::is_same_v<T, Tensor> || std::is_same_v<T, Operand>
  operator T() const {
    static_assert(
        sizeof(T) == 0,
        "In a formula, call functions without ft::, as in sigmoid(x), and pass tensors as inputs of map.");
    return {};
  }
};

}  // namespace ft::terms

namespace ft::detail {

using terms::Term;

template <size_t I>
struct FormulaInput {
  static constexpr unsigned kInputs = 1U << I;  // a bit for each input that it depends on

  template <class R, class... More>
  FT_HOST_DEVICE R operator()(R first, More... more) const {
    return Values<R, 1 + sizeof...(More)>{{first, more...}}.at[I];
  }
  template <size_t K, class R, class... X>
  FT_HOST_DEVICE R gradient(R d, X... /*inputs*/) const {
    return K == I ? d : 0;
  }
};

struct FormulaConstant {
  static constexpr unsigned kInputs = 0;
  Number number;

  template <class R, class... More>
  FT_HOST_DEVICE R operator()(R /*first*/, More... /*more*/) const {
    return number.as<R>();
  }
  template <size_t K, class R, class... X>
  FT_HOST_DEVICE R gradient(R /*d*/, X... /*inputs*/) const {
    return 0;
  }
};

template <size_t J, class Inner>
struct ArgumentOf {
  Inner inner;
};

// outer(inner(inputs...)...), with the chain rule.
template <class Outer, class Indices, class... Inner>
struct Composition;

template <class Outer, size_t... J, class... Inner>
struct Composition<Outer, std::index_sequence<J...>, Inner...> : ArgumentOf<J, Inner>... {
  static constexpr unsigned kInputs = (Inner::kInputs | ...);
  Outer outer;

  template <class... X>
  FT_HOST_DEVICE auto operator()(X... x) const {
    return outer(ArgumentOf<J, Inner>::inner(x...)...);
  }
  template <size_t K, class R, class... X>
  FT_HOST_DEVICE R gradient(R d, X... x) const {
    return (through<K, J>(ArgumentOf<J, Inner>::inner, d, x...) + ...);
  }

  // The part of input K's gradient that passes through one argument. A zero stays zero even where the slope
  // is infinite. Adding -0 changes no number, so the compiler drops it.
  template <size_t K, size_t kArgument, class Function, class R, class... X>
  FT_HOST_DEVICE R through(const Function& argument, R d, X... x) const {
    if constexpr ((Function::kInputs >> K & 1) == 0) {
      return R(-0.0);
    } else {
      const R so_far = argument.template gradient<K>(d, x...);
      const R passed = outer.template gradient<kArgument>(so_far, ArgumentOf<J, Inner>::inner(x...)...);
      return so_far == 0 ? 0 : passed;
    }
  }
};

// Tells a CUDA graph's check of a number that a kernel will hold.
Number noted(double number);

inline FormulaConstant function_of(double number) { return {noted(number)}; }
template <class Function>
Function function_of(const Term<Function>& term) {
  return term.function;
}

template <class T>
constexpr bool kIsTerm = false;
template <class Function>
constexpr bool kIsTerm<Term<Function>> = true;

// Terms and plain numbers, with at least one term.
template <class... T>
concept Terms = (kIsTerm<T> || ...) && ((kIsTerm<T> || std::is_arithmetic_v<T>)&&...);

template <class Outer, class... Arguments>
auto compose(const Outer& outer, const Arguments&... arguments) {
  using Function =
      Composition<Outer, std::index_sequence_for<Arguments...>, decltype(function_of(arguments))...>;
  return Term<Function>{Function{{function_of(arguments)}..., outer}};
}

}  // namespace ft::detail

namespace ft::terms {

// The operations on terms. Each means what the op of its name does.
#define FT_OF_ONE_TERM(name, Function)                                 \
  template <class F>                                                   \
  auto name(const Term<F>& x) {                                        \
    return detail::compose(detail::Activation<detail::Function>(), x); \
  }
#define FT_OF_TWO_TERMS(name, Function, ...) \
  template <class A, class B>                \
  requires detail::Terms<A, B>               \
  auto name(const A& a, const B& b) { return detail::compose(detail::Function(), __VA_ARGS__); }
FT_OF_ONE_TERM(exp, Exp)
FT_OF_ONE_TERM(log, Log)
FT_OF_ONE_TERM(sqrt, Sqrt)
FT_OF_ONE_TERM(abs, Abs)
FT_OF_ONE_TERM(sin, Sin)
FT_OF_ONE_TERM(cos, Cos)
FT_OF_ONE_TERM(tanh, Tanh)
FT_OF_ONE_TERM(sigmoid, Sigmoid)
FT_OF_ONE_TERM(log_sigmoid, LogSigmoid)
FT_OF_ONE_TERM(relu, Relu)
FT_OF_ONE_TERM(relu_squared, ReluSquared)
FT_OF_ONE_TERM(silu, Silu)
FT_OF_ONE_TERM(gelu, Gelu)
FT_OF_ONE_TERM(gelu_erf, GeluErf)
FT_OF_TWO_TERMS(operator+, Addition, a, b)
FT_OF_TWO_TERMS(operator-, Difference, a, b)
FT_OF_TWO_TERMS(operator*, Product, a, b)
FT_OF_TWO_TERMS(operator/, Quotient, a, b)
FT_OF_TWO_TERMS(maximum, Extremum<true>, a, b)
FT_OF_TWO_TERMS(minimum, Extremum<false>, a, b)
FT_OF_TWO_TERMS(operator<, Comparison<detail::Relation::less>, a, b)
FT_OF_TWO_TERMS(operator>, Comparison<detail::Relation::less>, b, a)
FT_OF_TWO_TERMS(operator<=, Comparison<detail::Relation::less_or_equal>, a, b)
FT_OF_TWO_TERMS(operator>=, Comparison<detail::Relation::less_or_equal>, b, a)
FT_OF_TWO_TERMS(equal, Comparison<detail::Relation::equal>, a, b)
FT_OF_TWO_TERMS(not_equal, Comparison<detail::Relation::not_equal>, a, b)
#undef FT_OF_ONE_TERM
#undef FT_OF_TWO_TERMS

template <class F>
auto operator-(const Term<F>& x) {
  return -1 * x;
}

template <class F>
auto pow(const Term<F>& x, double exponent) {
  return detail::compose(detail::Power(detail::noted(exponent).exact), x);
}

template <class F>
auto clamp(const Term<F>& x, double low, double high) {
  return detail::compose(detail::Clamp(detail::noted(low).exact, detail::noted(high).exact), x);
}

template <class F, class A, class B>
requires detail::Terms<Term<F>, A, B>
auto where(const Term<F>& condition, const A& a, const B& b) {
  return detail::compose(detail::Choice(), condition, a, b);
}

}  // namespace ft::terms
