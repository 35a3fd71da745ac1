// Term, the type that a formula for ft::map computes with. An operation on terms computes nothing: the type
// of its result records it. The GPU's kernels are compiled from that type, as nvcc could not compile them
// from the generic lambda itself. For the CPU, the type lists its steps.
#pragma once

#include "flashtape/ops/compare/compare.h"
#include "flashtape/ops/map/steps.h"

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
  int add_to(Steps& /*steps*/) const { return I; }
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
  int add_to(Steps& steps) const { return steps.constant(number); }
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

  int add_to(Steps& steps) const {
    Steps::Numbers numbers;
    if constexpr (!std::is_empty_v<Outer>) numbers = outer;
    return steps.apply(operation_of<Outer, sizeof...(J)>(), numbers,
                       {ArgumentOf<J, Inner>::inner.add_to(steps)...});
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

// A formula that returns a Var has been told of its mistake by Term's conversion.
FormulaConstant function_of(const Var& mistake);

template <class T>
inline constexpr bool kIsTerm = false;
template <class Function>
inline constexpr bool kIsTerm<Term<Function>> = true;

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

// The operations on terms. Each means what the op of its name does on floating tensors.
#define FT_OF_ONE_TERM(name, Function)                                 \
  template <class F>                                                   \
  auto name(const Term<F>& x) {                                        \
    return detail::compose(detail::Activation<detail::Function>(), x); \
  }
#define FT_OF_TWO_TERMS(name, result) \
  template <class A, class B>         \
  requires detail::Terms<A, B>        \
  auto name(const A& a, const B& b) { return result; }
#define FT_COMPOSED(name, Function) FT_OF_TWO_TERMS(name, detail::compose(detail::Function(), a, b))
FT_FUNCTIONS_OF_ONE(FT_OF_ONE_TERM)
FT_FUNCTIONS_OF_TWO(FT_COMPOSED)
FT_OF_TWO_TERMS(operator>, b < a)
FT_OF_TWO_TERMS(operator>=, b <= a)
FT_OF_TWO_TERMS(operator&&,
                detail::compose(detail::Choice(), a, detail::compose(detail::Choice(), b, 1, 0), 0))
FT_OF_TWO_TERMS(operator||,
                detail::compose(detail::Choice(), a, 1, detail::compose(detail::Choice(), b, 1, 0)))
#undef FT_OF_ONE_TERM
#undef FT_OF_TWO_TERMS
#undef FT_COMPOSED

template <class F>
auto operator!(const Term<F>& condition) {
  return equal(condition, 0);
}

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

template <class Condition, class A, class B>
requires detail::Terms<Condition, A, B>
auto where(const Condition& condition, const A& a, const B& b) {
  return detail::compose(detail::Choice(), condition, a, b);
}

}  // namespace ft::terms
