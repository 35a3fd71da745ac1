#include "flashtape/ops/matmul/matmul.h"

#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

constexpr int64_t kGpuWorkspaceBytes = 32 << 20;  // what cuBLAS asks for on Hopper

// The layout of x's matrices. If a library could not read them in place, x becomes a copy.
Gemm::Layout readable_layout(Tensor& x) {
  for (const bool transposed : {false, true}) {
    const int along = transposed ? -2 : -1;
    const int across = transposed ? -1 : -2;
    if (x.dim(along) != 1 && x.strides()[along] != 1) continue;
    if (x.dim(across) == 1) return {transposed, x.dim(along)};
    if (x.strides()[across] >= x.dim(along)) return {transposed, x.strides()[across]};
  }
  x = x.clone();
  return {false, x.dim(-1)};
}

Tensor corners(const Tensor& x) { return x.select(-1, 0).select(-1, 0); }
Tensor transposed(const Tensor& x) { return x.transpose(-1, -2); }
Tensor as_rows(const Tensor& x) { return x.reshape({x.shape().numel(0, x.rank() - 1), x.dim(-1)}); }

Tensor empty_product(const Tensor& a, const Tensor& b) {
  Shape shape =
      broadcast_shapes("matmul", a.shape().without(-1).without(-1), b.shape().without(-1).without(-1));
  shape.push_back(a.dim(-2));
  shape.push_back(b.dim(-1));
  return Tensor::empty(shape, a.dtype(), a.device());
}

// Adds scale * a b to an input's gradient.
void add_product(Backward& pass, int input, const Tensor& a, const Tensor& b, double scale) {
  if (!pass.needs_grad(input)) return;
  if (pass.input_shape(input) == pass.output_grad().shape().with(-2, a.dim(-2)).with(-1, b.dim(-1))) {
    return gemm(a, b, pass.input_grad(input), scale);
  }
  const Tensor product = empty_product(a, b);
  gemm(a, b, {product}, scale);
  add_broadcast_grad(pass, input, product);
}

}  // namespace

void detail::gemm(const Tensor& a, const Tensor& b, const GradTarget& c, double scale, const Tensor& bias) {
  const Device device = a.device();
  if (c.tensor.numel() == 0) return;
  if (a.dim(-1) == 0) return c.put(bias.defined() ? bias : Tensor::zeros({}, a.dtype(), device));
  if (device == Device::cpu && size_of(a.dtype()) == 2) {
    const Tensor wide = Tensor::empty(c.tensor.shape());
    gemm(a.to(DType::f32), b.to(DType::f32), {wide}, scale, bias.defined() ? bias.to(DType::f32) : bias);
    return c.put(wide);
  }
  std::array operands{a, b};
  const Gemm::Layout a_layout = readable_layout(operands[0]);
  const Gemm::Layout b_layout = readable_layout(operands[1]);
  const Tensor dense_bias = bias.defined() ? dense(bias) : bias;
  const std::array firsts{corners(operands[0]), corners(operands[1])};
  run(device,
      Gemm{Walk(corners(c.tensor), firsts), a.dim(-2), b.dim(-1), a.dim(-1), a_layout, b_layout, a.dtype(),
           c.tensor.dtype(), scale, c.accumulate, bias.defined() ? dense_bias.raw() : nullptr,
           Tensor::empty({device == Device::cuda ? kGpuWorkspaceBytes : 0}, DType::boolean, device)});
}

// da = dy b^T, and db = a^T dy.
Var matmul(const Var& a, const Var& b, double scale) {
  require_alike("matmul", a.value(), b.value());
  require(a.rank() >= 2 && b.rank() >= 2 && a.dim(-1) == b.dim(-2),
          "matmul: expected [..., M, K] and [..., K, N], got ", a.shape(), " and ", b.shape());
  const Tensor y = empty_product(a.value(), b.value());
  gemm(a.value(), b.value(), {y}, scale);
  return record("matmul", {a, b}, y, {{"a", a.value()}, {"b", b.value()}}, [scale](Backward& pass) {
    add_product(pass, 0, pass.output_grad(), transposed(pass.saved("b")), scale);
    add_product(pass, 1, transposed(pass.saved("a")), pass.output_grad(), scale);
  });
}

// dx = dy weight, dweight = dy^T x, and dbias is the sum of dy's rows.
Var linear(const Var& x, const Var& weight, const Var& bias) {
  require_alike("linear", x.value(), weight.value());
  require(x.rank() >= 1 && weight.rank() == 2 && x.dim(-1) == weight.dim(1),
          "linear: expected x [..., in] and weight [out, in], got ", x.shape(), " and ", weight.shape());
  if (bias.defined()) {
    require_alike("linear", x.value(), bias.value());
    require(bias.shape() == Shape{weight.dim(0)}, "linear: the bias is ", bias.shape(),
            ", but the weight is ", weight.shape());
  }
  const Tensor rows = as_rows(x.value());
  const Tensor y = Tensor::empty(x.shape().with(-1, weight.dim(0)), x.dtype(), x.device());
  gemm(rows, transposed(weight.value()), {as_rows(y)}, 1, bias.value());
  return record("linear", {x, weight, bias}, y, {{"x", rows}, {"weight", weight.value()}},
                [](Backward& pass) {
                  const Tensor dy = as_rows(pass.output_grad());
                  add_broadcast_grad(pass, 2, dy);
                  if (pass.needs_grad(1)) gemm(transposed(dy), pass.saved("x"), pass.input_grad(1));
                  if (pass.needs_grad(0)) {
                    const auto [dx, accumulate] = pass.input_grad(0);
                    gemm(dy, pass.saved("weight"), {as_rows(dx), accumulate});
                  }
                });
}

}  // namespace ft
