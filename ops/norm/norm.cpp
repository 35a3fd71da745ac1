#include "flashtape/ops/norm/norm.h"

#include "flashtape/ops/norm/formulas.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

template <class T>
void norm_backward(Backward& pass, bool centred) {
  const Tensor& x = pass.saved("x");
  const Tensor dy = dense(pass.output_grad());
  const auto* moments = pass.saved("moments").data<Real<T>>();
  // The residual stream's gradient is added in the same pass. Only a 16-bit parameter's has another dtype.
  const GradTarget target = pass.needs_grad(0) ? pass.input_grad(0) : GradTarget{Tensor::like(x)};
  const bool direct = target.tensor.dtype() == x.dtype() && is_dense(target.tensor);
  const Tensor dx = direct ? target.tensor : Tensor::like(x);
  const NormBackward<T> formula{
      centred, direct && target.accumulate, x.data<T>(), pass.saved("weight").data<T>(), dy.data<T>(),
      moments, dx.mutable_data<T>()};
  const int64_t rows = x.shape().numel(0, x.rank() - 1), width = x.dim(-1);
  if (ShortRowsBackward<T>::takes(x.device(), width)) {
    const int64_t parts = std::clamp<int64_t>(rows / 32, 1, 264);  // two blocks for each of an H100's SMs
    const Tensor sums = Tensor::empty({2, parts, width}, dtype_of<Real<T>>(), x.device());
    run_as<T>(x.device(), ShortRowsBackward<T>{formula, rows, static_cast<int>(width),
                                               static_cast<int>(parts), sums.mutable_data<Real<T>>()});
    add_broadcast_grad(pass, 1, sums.select(0, 0));
    add_broadcast_grad(pass, 2, sums.select(0, 1));
  } else {
    for_each_row(x, formula);
    const Tensor sums = Tensor::empty({2, width}, dtype_of<Real<T>>(), x.device()),
                 &both = pass.saved("moments");
    reduce_into({sums.select(0, 0), sums.select(0, 1)}, x.shape(), NormTerms(), x, dy, both.slice(-1, 0, 1),
                both.slice(-1, 1, 2));
    for (const int which : {0, 1}) pass.add_grad(1 + which, sums.select(0, which));
  }
  if (!direct) target.put(dx);
}

Var norm(const char* op, bool centred, const Var& input, const Var& weight, const Var& bias, double epsilon) {
  const auto checked = [&](const char* name, const Var& vector) {
    require_alike(op, input.value(), vector.value());
    require(input.rank() >= 1 && vector.shape() == Shape{input.dim(-1)}, op, ": the ", name, " is ",
            vector.shape(), ", but must match the last dimension of x, ", input.shape());
    return dense(vector.value());
  };
  const Tensor w = checked("weight", weight);
  const Tensor b = bias.defined() ? checked("bias", bias) : Tensor();
  const Tensor x = dense(input.value());
  const Tensor y = Tensor::like(x);
  const Tensor moments = Tensor::empty(x.shape().with(-1, 2), accumulator_of(x.dtype()), x.device());
  dispatch_floating(x.dtype(), [&]<class T>() {
    for_each_row(x, NormForward<T>{centred, static_cast<Real<T>>(epsilon), x.data<T>(), w.data<T>(),
                                   b.defined() ? b.data<T>() : nullptr, y.mutable_data<T>(),
                                   moments.mutable_data<Real<T>>()});
  });
  const auto derivative = [centred](Backward& pass) {
    dispatch_floating(pass.saved("x").dtype(), [&]<class T>() { norm_backward<T>(pass, centred); });
  };
  return record(op, {input, weight, bias}, y, {{"x", x}, {"weight", w}, {"moments", moments}}, derivative);
}

}  // namespace

Var layer_norm(const Var& x, const Var& weight, const Var& bias, double epsilon) {
  return norm("layer_norm", true, x, weight, bias, epsilon);
}

Var rms_norm(const Var& x, const Var& weight, double epsilon) {
  return norm("rms_norm", false, x, weight, {}, epsilon);
}

}  // namespace ft
