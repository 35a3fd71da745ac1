#include "flashtape/ops/arithmetic/arithmetic.h"

#include "flashtape/ops/arithmetic/formulas.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

template <class Formula>
Tensor combine(const char* op, Formula formula, const Var& a, const Var& b) {
  require_alike(op, a.value(), b.value());
  const Tensor y = Tensor::empty(broadcast_shapes(op, a.shape(), b.shape()), a.dtype(), a.device());
  return map_into(y, formula, a.value(), b.value());
}

Tensor negated(const Tensor& x) { return map(Affine{-1, 0}, x); }

Var affine(const char* op, const Var& x, double scale, double shift) {
  require_floating(op, x.value());
  return record(op, {x}, map(Affine{scale, shift}, x.value()), {}, [scale](Backward& pass) {
    pass.add_grad(0, scale == 1 ? pass.output_grad() : map(Affine{scale, 0}, pass.output_grad()));
  });
}

}  // namespace

Var operator+(const Var& a, const Var& b) {
  return record("add", {a, b}, combine("add", Sum(), a, b), {}, [](Backward& pass) {
    add_broadcast_grad(pass, 0, pass.output_grad());
    add_broadcast_grad(pass, 1, pass.output_grad());
  });
}

Var operator-(const Var& a, const Var& b) {
  return record("subtract", {a, b}, combine("subtract", Difference(), a, b), {}, [](Backward& pass) {
    add_broadcast_grad(pass, 0, pass.output_grad());
    if (pass.needs_grad(1)) add_broadcast_grad(pass, 1, negated(pass.output_grad()));
  });
}

Var operator*(const Var& a, const Var& b) {
  const Tensor y = combine("multiply", Product(), a, b);
  return record("multiply", {a, b}, y,
                {{"a", for_gradient_of(b, a.value())}, {"b", for_gradient_of(a, b.value())}},
                [](Backward& pass) {
                  if (pass.needs_grad(0))
                    add_broadcast_grad(pass, 0, map(Product(), pass.output_grad(), pass.saved("b")));
                  if (pass.needs_grad(1))
                    add_broadcast_grad(pass, 1, map(Product(), pass.output_grad(), pass.saved("a")));
                });
}

// da = dy / b, and db = -da * y.
Var operator/(const Var& a, const Var& b) {
  const Tensor y = combine("divide", Quotient(), a, b);
  return record("divide", {a, b}, y, {{"b", b.value()}, {"y", for_gradient_of(b, y)}}, [](Backward& pass) {
    const Tensor da = map(Quotient(), pass.output_grad(), pass.saved("b"));
    add_broadcast_grad(pass, 0, da);
    if (pass.needs_grad(1)) add_broadcast_grad(pass, 1, negated(map(Product(), da, pass.saved("y"))));
  });
}

Var operator+(const Var& a, double b) { return affine("add", a, 1, b); }
Var operator*(const Var& a, double b) { return affine("multiply", a, b, 0); }
Var operator-(double a, const Var& b) { return affine("subtract", b, -1, a); }
Var operator/(double a, const Var& b) { return Tensor::full({}, a, b.dtype(), b.device()) / b; }

}  // namespace ft
