// A language model's head and its loss as one op, a chunk of rows at a time.
#include "flashtape/core/storage.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/index/index.h"
#include "flashtape/ops/loss/logits_product.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/ops/loss/row_losses.h"
#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

// Few enough rows to bound the memory, and enough that adding to the weight's gradient is a small part of the
// work. On the GPU that takes about 1,800, however large the vocabulary is. The chunks are even, and whole
// tiles of the products.
int64_t rows_of_a_chunk(int64_t rows, int64_t row_bytes, Device device, bool has_dweight) {
  const bool on_gpu = device == Device::cuda;
  const int64_t least = on_gpu && has_dweight ? 1856 : 128;
  const int64_t most = std::max(least, (on_gpu ? 544 << 20 : 128 << 20) / row_bytes);
  return round_up(ceil_div(rows, ceil_div(rows, most)), 128);
}

// The rows whose targets count, if leaving out the others is worth a copy, as in fine-tuning on replies. Only
// the CPU does so: on the GPU, their number would change the sizes of a CUDA graph's kernels.
Tensor few_counted_rows(const Tensor& targets) {
  if (targets.device() != Device::cpu || !targets.storage()->has_values()) return {};
  std::vector<int32_t> rows;
  for (int32_t row = 0; const int32_t target : targets.to_vector<int32_t>()) {
    if (target >= 0) rows.push_back(row);
    ++row;
  }
  return 8 * std::ssize(rows) < 7 * targets.numel() ? Tensor::from(rows) : Tensor();
}

// to = (or +=) from * factor * row_factors, where either factor may be undefined. All are dense.
void scale_rows(const Tensor& from, const GradTarget& to, const Tensor& factor, const Tensor& row_factors) {
  dispatch_floating(from.dtype(), [&]<class T>() {
    const auto or_null = [](const Tensor& x) { return x.defined() ? x.data<Real<T>>() : nullptr; };
    for_each_row(from, ScaleRows<T>{or_null(factor), or_null(row_factors), from.data<T>(), to.accumulate,
                                    to.tensor.mutable_data<T>()});
  });
}

// Either may be undefined.
Tensor product_of(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() ? (Var(a) * b).value() : a.defined() ? a : b;
}

struct HeadOptions {
  double softcap;
  bool needs_dx, needs_dweight;
  bool fp8 = false;
  Tensor row_weights{};  // of the losses in their sum; not with FP8
};

// Takes the losses of the rows, a chunk at a time, and the gradients of their sum.
class ChunkedHead {
 public:
  ChunkedHead(const Var& x, const Var& weight, const RowLosses& losses, const HeadOptions& options)
      : x_(as_rows(x.value())),
        weight_(weight.value()),
        row_weights_(options.row_weights),
        losses_(losses),
        softcap_(options.softcap),
        fp8_(options.fp8),
        in_product_(FusedProduct::takes(x_, weight_)) {
    if (options.needs_dx) dx = Tensor::like(x_);
    if (options.needs_dweight) dweight = Tensor::empty(weight.shape(), accumulator_of(x.dtype()), x.device());
    if (x_.dim(0) == 0 && dweight.defined()) dweight.fill(0);
    if (in_product_ && !fp8_) dx_factors = losses.log_sums;
    weight_factor_ = weight_factor(weight, fp8_, /*by_columns=*/dx.defined());

    const int64_t rows = x_.dim(0), row_bytes = weight.dim(0) * static_cast<int64_t>(size_of(x.dtype()));
    const int64_t chunk =
        rows_of_a_chunk(std::max<int64_t>(rows, 1), row_bytes, x.device(), dweight.defined());
    for (int64_t first = 0; first < rows; first += chunk) add_chunk(first, std::min(rows, first + chunk));
  }

  Tensor dx, dweight;  // each undefined if it is not needed
  // If it is defined, what the rows of dx are still to be multiplied by, besides any row weights.
  Tensor dx_factors;

 private:
  void add_chunk(int64_t first, int64_t end) const {
    const auto chunk_of = [&](const Tensor& all) { return all.defined() ? all.slice(0, first, end) : all; };
    const Tensor x = chunk_of(x_);
    Factor x_factor = make_factor(x, {.fp8 = fp8_, .by_columns = dweight.defined()});
    const bool has_gradients = dx.defined() || dweight.defined();
    const Tensor logits = has_gradients || !in_product_ ? empty_logits(end - first) : Tensor();

    // Both ways overwrite the logits with their gradients. The first leaves a factor for each row to apply.
    const Tensor row_factors = in_product_ ? chunk_of(losses_.log_sums) : Tensor();
    if (in_product_) {
      const int64_t tiles_across = ceil_div(weight_.dim(0), FusedProduct::kTileColumns);
      run_fused_product(
          LogitsProduct{{x_factor, weight_factor_.t()},
                        x,
                        weight_,
                        losses_.classes,
                        losses_.class_check(),
                        static_cast<float>(softcap_),
                        chunk_of(losses_.ids.reshape({-1})),
                        chunk_of(losses_.terms),
                        row_factors,
                        logits,
                        Tensor::empty({end - first, tiles_across, 2}, DType::f32, Device::cuda)});
    } else {
      multiply(x_factor, weight_factor_.t(), {logits}, {.is_forward = true});
      losses_.add(logits, first, has_gradients, softcap_);
    }
    if (!has_gradients) return;

    // Most probabilities are tiny, so in FP8 their gradients need the format with the wider range.
    const Tensor bound = fp8_ ? Tensor::full({}, 1, DType::f32, x.device()) : Tensor();
    const Factor dlogits =
        make_factor(logits, {fp8_, dx.defined(), dweight.defined(), bound, Fp8Format::e5m2, row_factors});
    if (dweight.defined()) {
      if (const Tensor factors = product_of(chunk_of(dx_factors), chunk_of(row_weights_));
          factors.defined()) {
        x_factor.by_columns = dx.defined() ? chunk_of(dx) : Tensor::like(x);  // dx is not written yet
        scale_rows(x, {x_factor.by_columns}, {}, factors);
      }
      multiply(dlogits.t(), x_factor, {dweight, first > 0});
    }
    if (dx.defined()) multiply(dlogits, weight_factor_, {chunk_of(dx)});
  }

  Tensor empty_logits(int64_t rows) const {
    const Scope scope("logits");
    return Tensor::empty({rows, weight_.dim(0)}, weight_.dtype(), weight_.device());
  }

  Tensor x_, weight_, row_weights_;
  const RowLosses& losses_;
  double softcap_;
  bool fp8_, in_product_;
  Factor weight_factor_;
};

// The saved gradients are this op's own, so they can be scaled in place.
void scale_saved_gradients(Backward& pass) {
  const Tensor factor = mapped(Quotient(), pass.output_grad(), pass.saved("count"));
  if (pass.needs_grad(0)) {
    const Tensor& dx = pass.saved("dx");
    scale_rows(dx, {dx}, factor, pass.saved("dx factors"));
    pass.add_grad(0, dx.reshape(pass.input_shape(0)));
  }
  if (!pass.needs_grad(1)) return;
  const Tensor& dweight = pass.saved("dweight");
  const GradTarget target = pass.input_grad(1);
  if (target.tensor.dtype() == dweight.dtype() && is_dense(target.tensor))
    return scale_rows(dweight, target, factor, {});
  scale_rows(dweight, {dweight}, factor, {});
  target.put(dweight);
}

void log_probabilities_backward(Backward& pass, int classes, double softcap) {
  const Tensor row_weights = (-Var(pass.output_grad())).value().reshape({-1}).contiguous();
  Tensor dx = pass.saved("dx"), dx_factors = pass.saved("dx factors");
  if (pass.needs_grad(1)) {
    const Tensor &x = pass.saved("x"), &weight = pass.saved("weight");
    const RowLosses losses("backward", x.shape().with(-1, weight.dim(0)), x, pass.saved("targets"), classes);
    const ChunkedHead head(x, weight, losses, {softcap, pass.needs_grad(0), true, false, row_weights});
    pass.input_grad(1).put(head.dweight);
    dx = head.dx, dx_factors = head.dx_factors;
  }
  if (!pass.needs_grad(0)) return;
  scale_rows(dx, {dx}, {}, product_of(dx_factors, row_weights));
  pass.add_grad(0, dx.reshape(pass.input_shape(0)));
}

RowLosses checked_losses(const char* op, const Var& x, const Var& weight, const Tensor& targets,
                         std::optional<int64_t> classes, double softcap) {
  constexpr double kLargestCap = CappedCrossEntropyForward<float>::kLargestCap;
  require(0 <= softcap && softcap <= kLargestCap, op, ": the softcap must be from 0 to ", kLargestCap,
          ", got ", softcap);
  require_alike(op, x.value(), weight.value());
  require(x.rank() >= 1 && weight.rank() == 2 && x.dim(-1) == weight.dim(1), op,
          ": expected x [..., in] and weight [C, in], got ", x.shape(), " and ", weight.shape());
  return {op, x.shape().with(-1, weight.dim(0)), x.value(), targets, classes};
}

}  // namespace

Var linear_log_probabilities(const Var& x, const Var& weight, const Tensor& targets,
                             std::optional<int64_t> classes, double softcap) {
  constexpr const char* kOp = "linear_log_probabilities";
  const RowLosses losses = checked_losses(kOp, x, weight, targets, classes, softcap);
  const bool recomputes = Tape::records({weight});
  const ChunkedHead head(x, weight, losses, {softcap, Tape::records({x}) && !recomputes, false});
  return record(kOp, {x, weight}, (-Var(losses.each())).value(),
                {{"dx", head.dx},
                 {"dx factors", head.dx_factors},
                 {"x", for_gradient_of(weight, x.value())},
                 {"weight", for_gradient_of(weight, weight.value())},
                 {"targets", for_gradient_of(weight, losses.ids)}},
                [scored = losses.classes, softcap](Backward& pass) {
                  log_probabilities_backward(pass, scored, softcap);
                });
}

Var linear_cross_entropy(const Var& x, const Var& weight, const Tensor& targets,
                         std::optional<int64_t> classes, double softcap) {
  constexpr const char* kOp = "linear_cross_entropy";
  const RowLosses losses = checked_losses(kOp, x, weight, targets, classes, softcap);
  const int64_t rows = targets.numel();
  if (const Tensor counted = few_counted_rows(losses.ids); counted.defined()) {
    std::vector<int32_t> ids = losses.ids.to_vector<int32_t>();
    std::erase_if(ids, [](int32_t id) { return id < 0; });
    return linear_cross_entropy(index_select(reshape(x, {rows, x.dim(-1)}), 0, counted), weight,
                                Tensor::from(ids), classes, softcap);
  }
  const ChunkedHead head(x, weight, losses,
                         {softcap, Tape::records({x}), Tape::records({weight}),
                          Fp8Products::takes(weight, /*at_any_width=*/true)});
  const auto [loss, count] = losses.mean();
  return record(
      kOp, {x, weight}, loss,
      {{"dx", head.dx}, {"dweight", head.dweight}, {"count", count}, {"dx factors", head.dx_factors}},
      [](Backward& pass) { scale_saved_gradients(pass); });
}

}  // namespace ft
