// Two linear layers and the activation between them, as one op. On Hopper, the activation and its slope are
// epilogues of the products. Elsewhere they are passes of their own, but for GELU, which gemm applies.
#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/matmul/mlp_kernels.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

enum MlpInput { kX, kUp, kUpBias, kDown, kDownBias, kResidual };

// Where an epilogue leaves the largest magnitude of a tensor that will be rounded to FP8.
Tensor largest_for(bool fp8) { return fp8 ? Tensor::zeros({}, DType::f32, Device::cuda) : Tensor(); }

struct Hidden {
  Tensor kept;  // for backward: z, or from a product what HiddenGradientProduct reads
  Tensor h;
  Tensor largest{};  // of h, if that is known
};

const char* kept_name(bool in_products) { return in_products ? "slopes" : "z"; }

Hidden hidden_in_product(MlpKind kind, const LinearInputs& up, bool needs_dz, bool down_in_fp8) {
  const Shape shape = up.shape.with(-1, up.shape[-1] / (has_gates(kind) ? 2 : 1));
  const bool stores_slopes = needs_dz && kind != MlpKind::relu_squared;
  Hidden hidden{stores_slopes ? up.empty_result() : Tensor(), Tensor::empty(shape, up.dtype, Device::cuda),
                largest_for(down_in_fp8)};
  const Tensor bias = up.bias.defined() ? dense(up.bias) : up.bias;
  run_fused_product(HiddenProduct{{up.x, up.weight.t()}, kind, bias, hidden.kept, hidden.h, hidden.largest});
  if (!stores_slopes) hidden.kept = hidden.h;
  return hidden;
}

Hidden hidden_in_passes(MlpKind kind, const LinearInputs& up) {
  Hidden hidden;
  hidden.kept = up.result(kind == MlpKind::gelu ? &hidden.h : nullptr);
  if (kind == MlpKind::gelu_erf) hidden.h = mapped(Activation<GeluErf>(), hidden.kept);
  if (kind == MlpKind::relu_squared) hidden.h = mapped(Activation<ReluSquared>(), hidden.kept);
  if (kind == MlpKind::swiglu) hidden.h = apply_gates<Silu>(hidden.kept);
  if (kind == MlpKind::geglu) hidden.h = apply_gates<Gelu>(hidden.kept);
  return hidden;
}

struct HiddenGradient {
  Tensor dz;
  Tensor sums;       // rows that add up to the sum of dz's, which may be dz itself
  Tensor largest{};  // of dz, if that is known
};

HiddenGradient gradient_in_product(MlpKind kind, const FusedProduct& dh, const Tensor& slopes,
                                   bool needs_sums, bool up_in_fp8) {
  const Tensor dz = Tensor::like(slopes), largest = largest_for(up_in_fp8);
  const int64_t parts = FusedProduct::kEpilogueWarps * ceil_div(dz.dim(0), FusedProduct::kTileRows);
  const Tensor sums =
      needs_sums && !has_gates(kind) ? Tensor::empty({parts, dz.dim(1)}, DType::f32, Device::cuda) : Tensor();
  run_fused_product(HiddenGradientProduct{dh, kind, slopes, dz, largest, sums});
  return {dz, sums.defined() ? sums : dz, largest};
}

HiddenGradient gradient_in_passes(MlpKind kind, const Factor& dy, const Factor& down, const Tensor& z) {
  const Tensor dh = Tensor::empty({z.dim(0), down.by_columns.dim(1)}, z.dtype(), z.device());
  multiply(dy, down, {dh});
  if (kind == MlpKind::gelu) {
    const Tensor sums = Tensor::empty({1, z.dim(1)}, accumulator_of(z.dtype()), z.device());
    reduce_into({dh, sums}, z.shape(), GeluGradient(), dh, z);
    return {dh, sums};
  }
  const Tensor dz = kind == MlpKind::swiglu     ? gates_backward<Silu>(z, dh)
                    : kind == MlpKind::geglu    ? gates_backward<Gelu>(z, dh)
                    : kind == MlpKind::gelu_erf ? map_into(dh, Gradients<Activation<GeluErf>>(), dh, z)
                                                : map_into(dh, Gradients<Activation<ReluSquared>>(), dh, z);
  return {dz, dz};
}

// Adds the second layer's gradients, and returns that of z, which is undefined if nothing needs it.
HiddenGradient backward_to_z(Backward& pass, MlpKind kind, bool in_products) {
  const Factor h = saved_factor(pass, "h"), down = saved_factor(pass, "down");
  const Tensor& kept = pass.saved(kept_name(in_products));
  const Tensor given = in_products ? dense(pass.output_grad()) : pass.output_grad();
  const Factor dy = make_factor(given, {down.is_fp8(), kept.defined(), pass.needs_grad(kDown)});
  HiddenGradient result;
  const auto find_ddown = [&] {
    if (pass.needs_grad(kDown)) multiply(dy.t(), h, pass.input_grad(kDown));
  };
  const auto find_dz = [&] {
    if (!kept.defined()) return;
    result = in_products ? gradient_in_product(kind, {dy, down}, as_rows(kept), pass.needs_grad(kUpBias),
                                               pass.saved("x scale").defined())
                         : gradient_in_passes(kind, dy, down, as_rows(kept));
  };
  derive_side_by_side(pass,
                      {find_ddown, find_dz, [&] { add_broadcast_grad(pass, kDownBias, as_rows(given)); }});
  return result;
}

Var mlp(const char* op, MlpKind kind, const Var& x, const Var& up, const Var& up_bias, const Var& down,
        const Var& down_bias, const Var& residual) {
  const LinearInputs first(op, x, up, up_bias, {}, Fp8Products::takes(up));
  require(!has_gates(kind) || up.dim(0) % 2 == 0, op, ": expected up [2 hidden, in], got ", up.shape());
  const bool needs_dz = Tape::records({x, up, up_bias}), down_in_fp8 = Fp8Products::takes(down);
  const bool in_products = FusedProduct::pays(x.value(), up.value()) && down.rank() == 2 &&
                           FusedProduct::takes(x.value(), down.value()) &&
                           down.dim(1) * (has_gates(kind) ? 2 : 1) == up.dim(0);
  const Hidden hidden =
      in_products ? hidden_in_product(kind, first, needs_dz, down_in_fp8) : hidden_in_passes(kind, first);
  const LinearInputs second(op, hidden.h, down, down_bias, residual, down_in_fp8, hidden.largest, needs_dz);
  return record(op, {x, up, up_bias, down, down_bias, residual}, second.result(),
                {{"x", first.x.by_columns},
                 {"weight", first.weight.by_columns},
                 {kept_name(in_products), needs_dz ? hidden.kept : Tensor()},
                 {"h", second.x.by_columns},
                 {"down", second.weight.by_columns},
                 {"x scale", first.x.scale},
                 {"weight scale", first.weight.scale},
                 {"h scale", second.x.scale},
                 {"down scale", second.weight.scale}},
                [kind, in_products](Backward& pass) {
                  if (const HiddenGradient d = backward_to_z(pass, kind, in_products); d.dz.defined())
                    linear_backward(
                        pass, d.dz, [&] { add_broadcast_grad(pass, kUpBias, d.sums); }, d.largest);
                  pass.add_grad(kResidual, pass.output_grad());
                });
}

}  // namespace

Var gelu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
             const Var& residual) {
  return mlp("gelu_mlp", MlpKind::gelu, x, up, up_bias, down, down_bias, residual);
}

Var gelu_erf_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
                 const Var& residual) {
  return mlp("gelu_erf_mlp", MlpKind::gelu_erf, x, up, up_bias, down, down_bias, residual);
}

Var relu_squared_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
                     const Var& residual) {
  return mlp("relu_squared_mlp", MlpKind::relu_squared, x, up, up_bias, down, down_bias, residual);
}

Var swiglu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
               const Var& residual) {
  return mlp("swiglu_mlp", MlpKind::swiglu, x, up, up_bias, down, down_bias, residual);
}

Var geglu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
              const Var& residual) {
  return mlp("geglu_mlp", MlpKind::geglu, x, up, up_bias, down, down_bias, residual);
}

}  // namespace ft
