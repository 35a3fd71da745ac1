#include "flashtape/ops/matmul/factor.h"

#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/matmul/fp8_kernels.h"

namespace ft::detail {

Factor Factor::t() const {
  const auto flipped = [](const Tensor& x) { return x.defined() ? transposed(as_rows(x)) : x; };
  return {flipped(by_columns), flipped(by_rows), scale, format};
}

Factor make_factor(const Tensor& x, const FactorOptions& options) {
  if (options.fp8) return round_to_fp8(dense(as_rows(x)), options);
  return {options.by_rows ? x : Tensor(), options.by_columns ? x : Tensor()};
}

Factor weight_factor(const Var& weight, bool fp8, bool by_columns) {
  return fp8 ? Fp8Products::rounded(weight, by_columns)
             : make_factor(weight.value(), {.by_columns = by_columns});
}

Factor saved_factor(const Backward& pass, const std::string& name) {
  return {{}, pass.saved(name), pass.saved(name + " scale")};
}

void multiply(const Factor& a, const Factor& b, const GradTarget& c, const GemmExtras& extras) {
  const GradTarget rows{as_rows(c.tensor), c.accumulate};
  if (a.is_fp8()) return multiply_in_fp8(a, b, rows, extras);
  gemm(as_rows(a.by_rows), as_rows(b.by_columns), rows, extras);
}

LinearInputs::LinearInputs(const char* op, const Var& input, const Var& weights, const Var& added_bias,
                           const Var& added_residual, bool fp8, const Tensor& largest, bool needs_dx)
    : dtype(input.dtype()) {
  require_alike(op, input.value(), weights.value());
  require(input.rank() >= 1 && weights.rank() == 2 && input.dim(-1) == weights.dim(1), op,
          ": expected x [..., in] and weight [out, in], got ", input.shape(), " and ", weights.shape());
  shape = input.shape().with(-1, weights.dim(0));
  const auto checked = [&](const char* name, const Var& addend, const Shape& expected) {
    if (!addend.defined()) return Tensor();
    require_alike(op, input.value(), addend.value());
    require(addend.shape() == expected, op, ": the ", name, " is ", addend.shape(), ", but must be ",
            expected);
    return addend.value();
  };
  bias = checked("bias", added_bias, {weights.dim(0)});
  residual = checked("residual", added_residual, shape);
  x = make_factor(input.value(), {.fp8 = fp8, .by_columns = Tape::records({weights}), .largest = largest});
  weight = weight_factor(weights, fp8, /*by_columns=*/needs_dx || Tape::records({input}));
}

Tensor LinearInputs::result(Tensor* gelu) const {
  Tensor y = empty_result();
  GemmExtras extras{
      .bias = bias, .residual = residual.defined() ? as_rows(residual) : residual, .is_forward = true};
  if (gelu != nullptr) extras.gelu = as_rows(*gelu = Tensor::like(y));
  multiply(x, weight.t(), {y}, extras);
  return y;
}

void derive_side_by_side(const Backward& pass, const std::vector<std::function<void()>>& jobs) {
  if (pass.has_distinct_inputs()) return side_by_side(pass.output_grad().device(), jobs);
  for (const auto& job : jobs) job();
}

void linear_backward(Backward& pass, const Tensor& dy, const std::function<void()>& sum_others,
                     const Tensor& largest) {
  const Factor x = saved_factor(pass, "x"), weight = saved_factor(pass, "weight");
  const Factor d = make_factor(dy, {x.is_fp8(), pass.needs_grad(0), pass.needs_grad(1), largest});
  const auto add_product = [&](int input, const Factor& a, const Factor& b) {
    if (pass.needs_grad(input)) multiply(a, b, pass.input_grad(input));
  };
  derive_side_by_side(pass,
                      {[&] { add_product(1, d.t(), x); }, [&] { add_product(0, d, weight); }, sum_others});
}

}  // namespace ft::detail
