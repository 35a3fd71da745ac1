#include "flashtape/ops/matmul/matmul.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/matmul/gelu_gradient.h"
#include "flashtape/ops/matmul/gemm.h"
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

// dx = dy weight, and dweight = dy^T x.
void linear_backward(Backward& pass, const Tensor& dy) {
  if (pass.needs_grad(1)) gemm(transposed(as_rows(dy)), as_rows(pass.saved("x")), pass.input_grad(1));
  if (!pass.needs_grad(0)) return;
  const auto [dx, accumulate] = pass.input_grad(0);
  gemm(as_rows(dy), pass.saved("weight"), {as_rows(dx), accumulate});
}

// Writes dz = (dy weight) * the slope at z, and returns rows that add up to the sum of its own.
Tensor activation_backward(bool relu_squared, const Tensor& dy, const Tensor& weight, const Tensor& z,
                           const Tensor& dz) {
  const Device device = z.device();
  if (device == Device::cuda && gpu::target().capability == 90 && size_of(z.dtype()) == 2 && is_dense(dy) &&
      is_dense(weight) && (weight.dim(0) | weight.dim(1)) % 8 == 0 && std::min(dy.numel(), z.numel()) > 0) {
    Tensor sums = Tensor::empty({4 * ceil_div(z.dim(0), GeluProduct::kSide), z.dim(1)}, DType::f32, device);
    count_flops(2 * static_cast<double>(z.numel()) * static_cast<double>(dy.dim(1)));
    run(device, GeluProduct{dy, weight, z, dz, sums, relu_squared});
    return sums;
  }
  if (relu_squared) {
    const Tensor dh = Tensor::like(dz);
    gemm(dy, weight, {dh});
    map_into(dz, Activation<ReluSquared>(), z, dh);
    return dz;
  }
  gemm(dy, weight, {dz});
  Tensor sums;
  dispatch_floating(z.dtype(), [&]<class T>() {
    const GeluGradient<T> term{{z.data<T>(), dz.data<T>()}, dz.mutable_data<T>()};
    sums = sum_terms(device, 1, z.dim(0), z.dim(1), term);
  });
  return sums;
}

}  // namespace

Tensor detail::project(const char* op, const Var& x, const Var& weight, const Var& bias, const Var& residual,
                       Tensor* gelu) {
  require_alike(op, x.value(), weight.value());
  require(x.rank() >= 1 && weight.rank() == 2 && x.dim(-1) == weight.dim(1), op,
          ": expected x [..., in] and weight [out, in], got ", x.shape(), " and ", weight.shape());
  Tensor y = Tensor::empty(x.shape().with(-1, weight.dim(0)), x.dtype(), x.device());
  const auto checked = [&](const char* name, const Var& addend, const Shape& shape) {
    if (!addend.defined()) return Tensor();
    require_alike(op, x.value(), addend.value());
    require(addend.shape() == shape, op, ": the ", name, " is ", addend.shape(), ", but must be ", shape);
    return addend.rank() == 1 && shape == Shape{weight.dim(0)} ? addend.value() : as_rows(addend.value());
  };
  GemmExtras extras{1, checked("bias", bias, {weight.dim(0)}), checked("residual", residual, y.shape())};
  if (gelu != nullptr) extras.gelu = as_rows(*gelu = Tensor::like(y));
  gemm(as_rows(x.value()), transposed(weight.value()), {as_rows(y)}, extras);
  return y;
}

// da = dy b^T, and db = a^T dy.
Var matmul(const Var& a, const Var& b, double scale) {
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
  const Tensor y = project("linear", x, weight, bias, residual);
  return record("linear", {x, weight, bias, residual}, y,
                {{"x", for_gradient_of(weight, x.value())}, {"weight", for_gradient_of(x, weight.value())}},
                [](Backward& pass) {
                  add_broadcast_grad(pass, 2, pass.output_grad());
                  linear_backward(pass, pass.output_grad());
                  pass.add_grad(3, pass.output_grad());
                });
}

namespace {

// The activation is GELU, unless it is the squared ReLU.
Var fused_mlp(bool relu_squared, const Var& x, const Var& up, const Var& up_bias, const Var& down,
              const Var& down_bias, const Var& residual) {
  const char* op = relu_squared ? "relu_squared_mlp" : "gelu_mlp";
  Tensor h;
  const Tensor z = project(op, x, up, up_bias, {}, relu_squared ? nullptr : &h);
  if (relu_squared) h = map(Activation<ReluSquared>(), z);
  const Tensor y = project(op, h, down, down_bias, residual);
  const bool needs_dz = x.requires_grad() || up.requires_grad() || up_bias.requires_grad();
  const auto derivative = [relu_squared, needs_dz](Backward& pass) {
    const Tensor dy = as_rows(pass.output_grad());
    add_broadcast_grad(pass, 4, dy);
    if (pass.needs_grad(3)) gemm(transposed(dy), as_rows(pass.saved("h")), pass.input_grad(3));
    if (needs_dz) {
      const Tensor zs = as_rows(pass.saved("z")), dz = Tensor::like(zs);
      add_broadcast_grad(pass, 2, activation_backward(relu_squared, dy, pass.saved("down"), zs, dz));
      linear_backward(pass, dz);
    }
    pass.add_grad(5, pass.output_grad());
  };
  return record(op, {x, up, up_bias, down, down_bias, residual}, y,
                {{"x", for_gradient_of(up, x.value())},
                 {"weight", up.value()},
                 {"z", needs_dz ? z : Tensor()},
                 {"h", for_gradient_of(down, h)},
                 {"down", down.value()}},
                derivative);
}

}  // namespace

Var gelu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
             const Var& residual) {
  return fused_mlp(/*relu_squared=*/false, x, up, up_bias, down, down_bias, residual);
}

Var relu_squared_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
                     const Var& residual) {
  return fused_mlp(/*relu_squared=*/true, x, up, up_bias, down, down_bias, residual);
}

}  // namespace ft
