#include "flashtape/ops/matmul/matmul.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/matmul/gelu_gradient.h"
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

// cuBLASLt wants 16-bit rows that start on 16 bytes. The CPU's kernel never sees 16 bits.
bool product_takes_gelu(const Tensor& a, const Tensor& b) {
  if (a.dim(-1) == 0) return false;
  if (a.device() == Device::cpu) return size_of(a.dtype()) != 2;
  return size_of(a.dtype()) == 2 && is_dense(a) && is_dense(transposed(b)) && (b.dim(0) | b.dim(1)) % 8 == 0;
}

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

bool FewRowsProduct::takes(const Tensor& a, const Tensor& b, const GradTarget& c) {
  if (a.rank() != 2 || b.rank() != 2 || b.strides()[0] != 1 || c.tensor.dtype() != a.dtype() || c.accumulate)
    return false;
  const int64_t rows = a.dim(0);
  // With more rows than these, packing the weights for the CPU's tuned tile pays.
  if (a.device() == Device::cpu)
    return a.dtype() != DType::f64 && rows <= (a.dtype() == DType::f32 ? 16 : 48);
  // The GPU's kernel gains a few microseconds at its start, but each block reads all of the rows. So cuBLASLt
  // is faster on large weights.
  return size_of(a.dtype()) == 2 && rows <= 32 && b.dim(0) % 8 == 0 && is_dense(transposed(b)) &&
         b.numel() * std::max<int64_t>(rows, 8) <= int64_t{1} << 28;
}

void detail::gemm(const Tensor& a, const Tensor& b, const GradTarget& c, const GemmExtras& extras) {
  const Device device = a.device();
  const auto optional = [](const Tensor& x, const auto& convert) { return x.defined() ? convert(x) : x; };
  if (c.tensor.numel() == 0) return;
  const auto gelu_pass = [&] { map_into(extras.gelu, Activation<Gelu>(), c.tensor); };
  if (extras.gelu.defined() && !product_takes_gelu(a, b)) {
    gemm(a, b, c, {extras.scale, extras.bias, extras.residual});
    return gelu_pass();
  }
  if (a.dim(-1) == 0) {
    c.put(extras.bias.defined() ? extras.bias : Tensor::zeros({}, a.dtype(), device));
    return extras.residual.defined() ? c.tensor.add_from(extras.residual) : void();
  }
  const Tensor bias = optional(extras.bias, dense), residual = optional(extras.residual, dense);
  if (FewRowsProduct::takes(a, b, c)) {
    count_flops(2 * static_cast<double>(c.tensor.numel()) * static_cast<double>(a.dim(-1)));
    const Tensor rows = dense(device == Device::cpu ? a.to(DType::f32) : a);
    run(device, FewRowsProduct{rows, b, c.tensor, bias, residual, static_cast<float>(extras.scale)});
    return extras.gelu.defined() ? gelu_pass() : void();
  }
  if (device == Device::cpu && size_of(a.dtype()) == 2) {
    const auto widened = [](const Tensor& x) {  // in the order of its memory
      return x.rank() >= 2 && x.strides()[-2] == 1 ? transposed(transposed(x).to(DType::f32))
                                                   : x.to(DType::f32);
    };
    const Tensor wide = Tensor::empty(c.tensor.shape());
    gemm(widened(a), widened(b), {wide},
         {extras.scale, optional(extras.bias, widened), optional(extras.residual, widened)});
    return c.put(wide);
  }
  std::array operands{a, b};
  const Gemm::Layout a_layout = readable_layout(operands[0]);
  const Gemm::Layout b_layout = readable_layout(operands[1]);
  const std::array firsts{corners(operands[0]), corners(operands[1])};
  count_flops(2 * static_cast<double>(c.tensor.numel()) * static_cast<double>(a.dim(-1)));
  const auto address = [](const Tensor& x) { return x.defined() ? x.raw() : nullptr; };
  Gemm kernel{Walk(corners(c.tensor), firsts),
              a.dim(-2),
              b.dim(-1),
              a.dim(-1),
              a_layout,
              b_layout,
              a.dtype(),
              c.tensor.dtype(),
              extras.scale,
              c.accumulate,
              address(bias),
              address(residual),
              extras.gelu.defined() ? extras.gelu.mutable_raw() : nullptr};
  kernel.workspace = device == Device::cpu ? kernel.cpu_workspace()
                                           : Tensor::empty({kGpuWorkspaceBytes}, DType::boolean, device);
  kernel.gelu_pass = gelu_pass;
  run(device, kernel);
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
