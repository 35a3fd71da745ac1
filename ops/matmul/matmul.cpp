#include "flashtape/ops/matmul/matmul.h"

#include "flashtape/core/host_values.h"
#include "flashtape/ops/matmul/factor.h"
#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

Tensor empty_product(const Tensor& a, const Tensor& b) {
  Shape shape =
      broadcast_shapes("matmul", a.shape().without(-1).without(-1), b.shape().without(-1).without(-1));
  shape.push_back(a.dim(-2));
  shape.push_back(b.dim(-1));
  return Tensor::empty(shape, a.dtype(), a.device());
}

// Adds scale * a b to an input's gradient.
void add_product(Backward& pass, int input, const Tensor& a, const Tensor& b, double scale) {
  if (pass.input_shape(input) == pass.output_grad().shape().with(-2, a.dim(-2)).with(-1, b.dim(-1))) {
    return gemm(a, b, pass.input_grad(input), {scale});
  }
  const Tensor product = empty_product(a, b);
  gemm(a, b, {product}, {scale});
  add_broadcast_grad(pass, input, product);
}

}  // namespace

// da = dy b^T, and db = a^T dy.
Var matmul(const Var& a, const Var& b, double scale) {
  detail::note_host_values(scale);
  require_alike("matmul", a.value(), b.value());
  require(a.rank() >= 2 && b.rank() >= 2 && a.dim(-1) == b.dim(-2),
          "matmul: expected [..., M, K] and [..., K, N], got ", a.shape(), " and ", b.shape());
  const Tensor y = empty_product(a.value(), b.value());
  gemm(a.value(), b.value(), {y}, {scale});
  return record("matmul", {a, b}, y,
                {{"a", for_gradient_of(b, a.value())}, {"b", for_gradient_of(a, b.value())}},
                [scale](Backward& pass) {
                  if (pass.needs_grad(0))
                    add_product(pass, 0, pass.output_grad(), transposed(pass.saved("b")), scale);
                  if (pass.needs_grad(1))
                    add_product(pass, 1, transposed(pass.saved("a")), pass.output_grad(), scale);
                });
}

Var linear(const Var& x, const Var& weight, const Var& bias, const Var& residual) {
  const LinearInputs in("linear", x, weight, bias, residual, Fp8Products::takes(weight));
  return record("linear", {x, weight, bias, residual}, in.result(),
                {{"x", in.x.by_columns},
                 {"weight", in.weight.by_columns},
                 {"x scale", in.x.scale},
                 {"weight scale", in.weight.scale}},
                [](Backward& pass) {
                  const Tensor& dy = pass.output_grad();
                  linear_backward(pass, dy, [&] { add_broadcast_grad(pass, 2, dy); });
                  pass.add_grad(3, dy);
                });
}

}  // namespace ft
