#include "flashtape/ops/arithmetic/arithmetic.h"

#include "flashtape/core/host_values.h"
#include "flashtape/ops/arithmetic/formulas.h"
#include "flashtape/ops/compare/compare.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

bool is_integer(const Var& x) { return x.defined() && x.dtype() == DType::i32; }

const Var& not_integer(const Var& x) {
  require(!is_integer(x), "divide: a quotient with ", x.value(),
          " is rounded down, but the number is floating. Write it as an integer, or cast the tensor first");
  return x;
}

// Both operands as Vars of one device, and of one floating dtype or i32.
std::array<Var, 2> numeric(const char* op, const Operand& a, const Operand& b) {
  std::array<Var, 2> vars = as_vars(op, a, b);
  require(vars[0].dtype() != DType::boolean, op, ": expected floating or i32 tensors, got ", vars[0].value(),
          "; convert it first");
  return vars;
}

template <class Formula>
Tensor combine(const char* op, const Formula& formula, const Operand& a, const Operand& b) {
  const std::array<Var, 2> vars = numeric(op, a, b);
  return broadcast_map(op, formula, vars[0].dtype(), vars[0], vars[1]);
}

// `saved` has a bit for each operand that backward needs.
template <class Function>
Var record_pair(const char* op, const Operand& a, const Operand& b, unsigned saved = ~0U) {
  const std::array<Var, 2> vars = numeric(op, a, b);
  return record_elementwise<LibraryCompiler>(op, Function(), vars[0].dtype(), saved, vars[0], vars[1]);
}

Tensor scaled(const Tensor& x, double scale, double shift = 0) {
  return mapped(Affine{Number(scale), Number(shift)}, x);
}

Var affine(const char* op, const Var& x, double scale, double shift) {
  if (is_integer(x)) {
    const Var product = scale == 1 ? x : record_pair<Product>(op, x, scale);
    return shift == 0 && scale != 1 ? product : product + as_vars(op, x, shift)[1];
  }
  note_host_values(scale, shift);
  require_floating(op, x.value());
  return record(op, {x}, scaled(x.value(), scale, shift), {}, [scale](Backward& pass) {
    pass.add_grad(0, scale == 1 ? pass.output_grad() : scaled(pass.output_grad(), scale));
  });
}

Var divide_integers(const char* op, const Operand& a, const Operand& b, bool gives_remainder) {
  const std::array<Var, 2> vars = as_vars(op, a, b);
  require(is_integer(vars[0]), op, ": expected i32 tensors, got ", vars[0].value());
  const IntegerDivision formula{gives_remainder, IndexCheck(op, 0, vars[0].device())};
  if (vars[1].device() == Device::cpu && !dry_run())
    require(sum_to(equal(vars[1], 0), {}).item() == 0, formula.by_zero);
  return record(op, {vars[0], vars[1]}, combine(op, formula, vars[0], vars[1]), {}, [](Backward&) {});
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
    if (pass.needs_grad(1)) pass.add_grad(1, scaled(sum_to(pass.output_grad(), pass.input_shape(1)), -1));
  });
}

// Each factor is needed only for the other's gradient.
Var operator*(const Var& a, const Var& b) {
  return record_pair<Product>("multiply", a, b, (b.requires_grad() ? 1 : 0) | (a.requires_grad() ? 2 : 0));
}

Var operator/(const Var& a, const Var& b) {
  if (is_integer(a)) return divide_integers("divide", a, b, false);
  return record_pair<Quotient>("divide", a, b, b.requires_grad() ? 3 : 2);
}

Var operator%(const Operand& a, const Operand& b) { return divide_integers("remainder", a, b, true); }
Var maximum(const Operand& a, const Operand& b) { return record_pair<Extremum<true>>("maximum", a, b); }
Var minimum(const Operand& a, const Operand& b) { return record_pair<Extremum<false>>("minimum", a, b); }

Var operator+(const Var& a, double b) { return affine("add", a, 1, b); }
Var operator*(const Var& a, double b) { return affine("multiply", a, b, 0); }
Var operator-(double a, const Var& b) { return affine("subtract", b, -1, a); }
Var operator-(const Var& a, double b) { return is_integer(a) ? a - as_vars("subtract", a, b)[1] : a + -b; }
Var operator/(double a, const Var& b) { return divide(a, not_integer(b)); }
Var operator/(const Var& a, double b) { return divide(not_integer(a), b); }
Var detail::divide(double a, const Var& b) { return as_vars("divide", a, b)[0] / b; }
Var detail::divide(const Var& a, double b) {
  return is_integer(a) ? a / as_vars("divide", a, b)[1] : a * (1 / b);
}

}  // namespace ft
