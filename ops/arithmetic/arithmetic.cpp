#include "flashtape/ops/arithmetic/arithmetic.h"

#include "flashtape/core/host_values.h"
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
  note_host_values(scale, shift);
  require_floating(op, x.value());
  return record(op, {x}, map(Affine{scale, shift}, x.value()), {}, [scale](Backward& pass) {
    pass.add_grad(0, scale == 1 ? pass.output_grad() : map(Affine{scale, 0}, pass.output_grad()));
  });
}

template <class T>
void add_gated_backward(Backward& pass, GatedRows layout) {
  const Tensor &y = pass.saved("y"), dout = dense(pass.output_grad());
  const int64_t width = y.dim(-1) / layout.y_rows;
  // Only a 16-bit parameter's gradient has another dtype.
  const GradTarget target = pass.needs_grad(1) ? pass.input_grad(1) : GradTarget{Tensor::like(y)};
  const bool direct = target.tensor.dtype() == y.dtype() && is_dense(target.tensor);
  const Tensor dy = direct ? target.tensor : Tensor::like(y);
  const Tensor dgates = Tensor::empty(y.shape().with(-1, layout.y_rows), dtype_of<Real<T>>(), y.device());
  for_each_row(y.reshape({y.numel() / width, width}),
               AddGatedBackward<T>{layout, direct && target.accumulate, dout.data<T>(), y.data<T>(),
                                   pass.saved("gates").data<T>(), dy.mutable_data<T>(),
                                   dgates.mutable_data<Real<T>>()});
  if (!direct) target.put(dy);
  add_broadcast_grad(pass, 2, dgates);
  pass.add_grad(0, dout);
}

}  // namespace

Var add_gated(const Var& x, const Var& y, const Var& gates) {
  require_alike("add_gated", x.value(), y.value());
  require_alike("add_gated", x.value(), gates.value());
  const int64_t groups = gates.rank() >= 1 ? gates.dim(-1) : 0;
  require(x.rank() >= 1 && y.rank() == x.rank() && y.shape().without(-1) == x.shape().without(-1) &&
              gates.shape() == y.shape().with(-1, groups) && 1 <= groups && groups <= y.dim(-1) &&
              y.dim(-1) <= x.dim(-1) && y.dim(-1) % groups == 0 && x.dim(-1) % (y.dim(-1) / groups) == 0,
          "add_gated: expected x [..., N], y [..., M] and gates [..., G], where M / G divides N, got ",
          x.shape(), ", ", y.shape(), " and ", gates.shape());
  const int64_t width = y.dim(-1) / groups;
  const GatedRows layout{x.dim(-1) / width, groups};
  const Tensor a = dense(x.value()), b = dense(y.value()), factors = gates.value().contiguous(),
               out = Tensor::like(a);
  dispatch_floating(a.dtype(), [&]<class T>() {
    for_each_row(a.reshape({a.numel() / width, width}),
                 AddGated<T>{layout, a.data<T>(), b.data<T>(), factors.data<T>(), out.mutable_data<T>()});
  });
  return record("add_gated", {x, y, gates}, out, {{"y", b}, {"gates", factors}}, [layout](Backward& pass) {
    dispatch_floating(pass.saved("y").dtype(), [&]<class T>() { add_gated_backward<T>(pass, layout); });
  });
}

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
