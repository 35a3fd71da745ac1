// A linear layer whose weight has a low-rank update, as LoRA trains it.
#include "flashtape/ops/matmul/low_rank.h"

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/matmul/factor.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

Tensor product(const Tensor& a, const Tensor& b, const GemmExtras& extras = {}) {
  Tensor c = Tensor::empty({a.dim(0), b.dim(1)}, a.dtype(), a.device());
  gemm(a, b, {c}, extras);
  return c;
}

// dx = dy (weight + scale b a), da = scale (dy b)^T x, and db = scale dy^T (x a^T).
void folded_backward(Backward& pass, double scale) {
  enum Input { kX, kWeight, kA, kB, kBias, kResidual };
  const Tensor dy = as_rows(pass.output_grad()), &a = pass.saved("a"), &b = pass.saved("b");
  const auto x = [&] { return as_rows(pass.saved("x")); };
  if (pass.needs_grad(kA)) gemm(transposed(product(dy, b)), x(), pass.input_grad(kA), {scale});
  if (pass.needs_grad(kB)) gemm(transposed(dy), product(x(), transposed(a)), pass.input_grad(kB), {scale});
  if (pass.needs_grad(kWeight)) gemm(transposed(dy), x(), pass.input_grad(kWeight));
  if (pass.needs_grad(kX)) {
    const auto [dx, accumulate] = pass.input_grad(kX);
    const Tensor& sum = pass.saved("sum");
    gemm(dy, sum.defined() ? sum : folded(pass.saved("weight"), a, b, scale), {as_rows(dx), accumulate});
  }
  add_broadcast_grad(pass, kBias, dy);
  pass.add_grad(kResidual, pass.output_grad());
}

}  // namespace

Tensor detail::folded(const Tensor& weight, const Tensor& a, const Tensor& b, double scale) {
  return product(b, a, {.scale = scale, .residual = weight});
}

Var detail::spread_into_blocks(const Var& b, const Tensor& part_of_row, int parts) {
  const auto rank = static_cast<int>(b.dim(1));
  const Tensor in = b.value().contiguous(),
               blocks = Tensor::empty({b.dim(0), int64_t{parts} * rank}, b.dtype(), b.device());
  dispatch_floating(b.dtype(), [&]<class T>() {
    const SpreadIntoBlocks<T> formula{rank, parts, part_of_row.data<int32_t>(), in.data<T>(),
                                      blocks.mutable_data<T>()};
    run_as<T>(b.device(), Each<SpreadIntoBlocks<T>>{blocks.numel(), formula});
  });
  return record("spread_into_blocks", {b}, blocks, {{"part_of_row", part_of_row}},
                [rank, parts](Backward& pass) {
                  const Tensor dblocks = pass.output_grad().contiguous(),
                               db = Tensor::empty(pass.input_shape(0), dblocks.dtype(), dblocks.device());
                  dispatch_floating(db.dtype(), [&]<class T>() {
                    const GatherFromBlocks<T> formula{rank, parts, pass.saved("part_of_row").data<int32_t>(),
                                                      dblocks.data<T>(), db.mutable_data<T>()};
                    run_as<T>(db.device(), Each<GatherFromBlocks<T>>{db.numel(), formula});
                  });
                  pass.add_grad(0, db);
                });
}

// Products with a and b are narrow, so their time goes into moving memory. Added to the results, the update
// costs a pass over y and one over dx. Folded into the weight, it costs two passes over that.
Var low_rank_linear(const Var& x, const Var& weight, const Var& a, const Var& b, double scale,
                    const Var& bias, const Var& residual) {
  constexpr const char* kOp = "low_rank_linear";
  for (const Var& other : {weight, a, b}) require_alike(kOp, x.value(), other.value());
  require(x.rank() >= 1 && weight.rank() == 2 && a.rank() == 2 && x.dim(-1) == weight.dim(1) &&
              a.dim(1) == weight.dim(1) && b.shape() == Shape{weight.dim(0), a.dim(0)},
          kOp, ": expected x [..., in], weight [out, in], a [rank, in] and b [out, rank], got ", x.shape(),
          ", ", weight.shape(), ", ", a.shape(), " and ", b.shape());
  const int64_t rows = x.shape().numel(0, x.rank() - 1), out = weight.dim(0), in = weight.dim(1);
  const int64_t activations = rows * (in + out), weights = in * out;
  if (activations <= 2 * weights)
    return linear(linear(x, a) * scale, b, {}, linear(x, weight, bias, residual));

  const Tensor sum = folded(weight.value(), a.value(), b.value(), scale),
               y = LinearInputs(kOp, x, sum, bias, residual, /*fp8=*/false).result();
  // In a large batch memory is scarce, and making the sum again in backward is a small part of the work.
  const bool saves_sum = x.requires_grad() && activations < 8 * weights;
  const bool needs_x = weight.requires_grad() || a.requires_grad() || b.requires_grad();
  return record(kOp, {x, weight, a, b, bias, residual}, y,
                {{"x", needs_x ? x.value() : Tensor()},
                 {"weight", weight.value()},
                 {"sum", saves_sum ? sum : Tensor()},
                 {"a", a.value()},
                 {"b", b.value()}},
                [scale](Backward& pass) { folded_backward(pass, scale); });
}

}  // namespace ft
