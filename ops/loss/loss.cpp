#include "flashtape/ops/loss/loss.h"

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/arithmetic/formulas.h"
#include "flashtape/ops/index/index.h"
#include "flashtape/ops/loss/formulas.h"
#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

// The losses of the rows, gathered a chunk of logits at a time.
class RowLosses {
 public:
  RowLosses(const char* op, const Shape& logits, const Tensor& like, const Tensor& targets,
            std::optional<int64_t> asked) {
    require(logits.rank() >= 1 && targets.defined() && targets.dtype() == DType::i32 &&
                targets.shape() == logits.without(-1),
            op, ": expected logits [..., C] and i32 targets [...], got ", logits, " and ", targets);
    require(1 <= asked.value_or(logits[-1]) && asked.value_or(1) <= logits[-1], op, ": ", asked.value_or(0),
            " classes do not fit logits ", logits);
    classes = static_cast<int>(asked.value_or(logits[-1]));
    ids = targets.to(like.device()).contiguous();
    log_sums = Tensor::empty({ids.numel()}, accumulator_of(like.dtype()), like.device());
    terms_ = Tensor::empty({ids.numel(), 2}, log_sums.dtype(), like.device());
  }

  // Dense logits, of the rows from `first` on.
  void add(const Tensor& logits, int64_t first, bool overwrite_with_gradients, double softcap = 0) const {
    dispatch_floating(logits.dtype(), [&]<class T>() {
      const CrossEntropyForward<T> plain{classes,
                                         IndexCheck("cross_entropy: target", classes, ids.device()),
                                         logits.data<T>(),
                                         ids.data<int32_t>() + first,
                                         log_sums.mutable_data<Real<T>>() + first,
                                         terms_.mutable_data<Real<T>>() + 2 * first,
                                         overwrite_with_gradients ? logits.mutable_data<T>() : nullptr};
      softcap == 0 ? for_each_row(logits, plain)
                   : for_each_row(logits, CappedCrossEntropyForward<T>{plain, static_cast<Real<T>>(softcap)});
    });
    IndexCheck::finish();
  }

  Tensor each() const { return terms_.select(1, 0).clone().reshape(ids.shape()); }

  // The mean, and what it was divided by, which is at least 1.
  std::pair<Tensor, Tensor> mean() const {
    const Tensor totals = sum_to(terms_, {2});
    const Tensor count = map(AtLeastOne(), totals.select(0, 1));
    return {map(Quotient(), totals.select(0, 0), count), count};
  }

  int classes;
  Tensor ids, log_sums;

 private:
  Tensor terms_;
};

// `dlosses` has the gradient of each row's loss, or one for them all.
void add_logit_gradients(Backward& pass, int classes, const Tensor& dlosses) {
  const Tensor dx = Tensor::like(pass.saved("logits"));
  dispatch_floating(dx.dtype(), [&]<class T>() {
    using R = Real<T>;
    for_each_row(
        dx, CrossEntropyBackward<T>{classes, pass.saved("logits").data<T>(),
                                    pass.saved("targets").data<int32_t>(), pass.saved("log_sums").data<R>(),
                                    dlosses.data<R>(), dlosses.numel() > 1 ? 1 : 0, dx.mutable_data<T>()});
  });
  pass.add_grad(0, dx);
}

// Few enough rows to bound the memory, and enough that adding to the weight's gradient is a small part of the
// work. The chunks are even, and whole tiles of the products.
int64_t rows_of_a_chunk(int64_t rows, int64_t row_bytes, Device device) {
  const int64_t most = std::max<int64_t>(128, (device == Device::cuda ? 544 << 20 : 128 << 20) / row_bytes);
  return round_up(ceil_div(rows, ceil_div(rows, most)), 128);
}

// The rows whose targets count, if leaving out the others is worth a copy, as in fine-tuning on replies. Only
// the CPU does so: on the GPU, their number would change the sizes of a CUDA graph's kernels.
Tensor few_counted_rows(const Tensor& targets) {
  if (targets.device() != Device::cpu || dry_run()) return {};
  std::vector<int32_t> rows;
  for (int32_t row = 0; const int32_t target : targets.to_vector<int32_t>()) {
    if (target >= 0) rows.push_back(row);
    ++row;
  }
  return 8 * std::ssize(rows) < 7 * targets.numel() ? Tensor::from(rows) : Tensor();
}

}  // namespace

Var cross_entropy(const Var& logits, const Tensor& targets, std::optional<int64_t> classes) {
  require_floating("cross_entropy", logits.value());
  const RowLosses losses("cross_entropy", logits.shape(), logits.value(), targets, classes);
  const Tensor x = dense(logits.value());
  losses.add(x, 0, false);
  const auto [loss, count] = losses.mean();
  const auto derivative = [scored = losses.classes](Backward& pass) {
    add_logit_gradients(pass, scored, map(Quotient(), pass.output_grad(), pass.saved("count")));
  };
  return record("cross_entropy", {logits}, loss,
                {{"logits", x}, {"targets", losses.ids}, {"log_sums", losses.log_sums}, {"count", count}},
                derivative);
}

Var cross_entropy_per_token(const Var& logits, const Tensor& targets, std::optional<int64_t> classes) {
  constexpr const char* kOp = "cross_entropy_per_token";
  require_floating(kOp, logits.value());
  const RowLosses losses(kOp, logits.shape(), logits.value(), targets, classes);
  const Tensor x = dense(logits.value());
  losses.add(x, 0, false);
  return record(kOp, {logits}, losses.each(),
                {{"logits", x}, {"targets", losses.ids}, {"log_sums", losses.log_sums}},
                [scored = losses.classes](Backward& pass) {
                  add_logit_gradients(pass, scored, pass.output_grad().contiguous());
                });
}

Var linear_cross_entropy(const Var& x, const Var& weight, const Tensor& targets,
                         std::optional<int64_t> classes, double softcap) {
  constexpr const char* kOp = "linear_cross_entropy";
  constexpr double kLargestCap = CappedCrossEntropyForward<float>::kLargestCap;
  require(0 <= softcap && softcap <= kLargestCap, kOp, ": the softcap must be from 0 to ", kLargestCap,
          ", got ", softcap);
  require_alike(kOp, x.value(), weight.value());
  require(x.rank() >= 1 && weight.rank() == 2 && x.dim(-1) == weight.dim(1), kOp,
          ": expected x [..., in] and weight [C, in], got ", x.shape(), " and ", weight.shape());
  const RowLosses losses(kOp, x.shape().with(-1, weight.dim(0)), x.value(), targets, classes);
  const int64_t rows = targets.numel();
  if (const Tensor counted = few_counted_rows(losses.ids); counted.defined()) {
    std::vector<int32_t> ids = losses.ids.to_vector<int32_t>();
    std::erase_if(ids, [](int32_t id) { return id < 0; });
    return linear_cross_entropy(index_select(reshape(x, {rows, x.dim(-1)}), 0, counted), weight,
                                Tensor::from(ids), classes, softcap);
  }
  const Tensor inputs = x.value().reshape({rows, x.dim(-1)});
  const Tensor& w = weight.value();
  // Of the summed loss.
  const Tensor dx = Tape::records({x}) ? Tensor::like(inputs) : Tensor();
  const Tensor dweight =
      Tape::records({weight}) ? Tensor::empty(w.shape(), accumulator_of(w.dtype()), w.device()) : Tensor();
  if (rows == 0 && dweight.defined()) dweight.fill(0);
  const int64_t chunk = rows_of_a_chunk(rows + (rows == 0 ? 1 : 0),
                                        w.dim(0) * static_cast<int64_t>(size_of(w.dtype())), w.device());
  for (int64_t first = 0; first < rows; first += chunk) {
    const Tensor part = inputs.slice(0, first, std::min(rows, first + chunk));
    const Tensor logits = [&] {
      const Scope scope("logits");
      return Tensor::empty({part.dim(0), w.dim(0)}, w.dtype(), w.device());
    }();
    gemm(part, w.transpose(0, 1), {logits});
    losses.add(logits, first, dx.defined() || dweight.defined(), softcap);
    if (dx.defined()) gemm(logits, w, {dx.slice(0, first, first + part.dim(0))});
    if (dweight.defined()) gemm(logits.transpose(0, 1), part, {dweight, first > 0});
  }
  const auto [loss, count] = losses.mean();

  return record(kOp, {x, weight}, loss, {{"dx", dx}, {"dweight", dweight}, {"count", count}},
                [](Backward& pass) {
                  const Tensor factor = map(Quotient(), pass.output_grad(), pass.saved("count"));
                  for (const int input : {0, 1}) {
                    if (!pass.needs_grad(input)) continue;
                    const Tensor& grad =
                        pass.saved(input == 0 ? "dx" : "dweight");  // this op's own, and needed no more
                    dispatch_floating(grad.dtype(), [&]<class T>() {
                      for_each_row(grad, ScaleRows<T>{factor.data<Real<T>>(), grad.mutable_data<T>()});
                    });
                    pass.add_grad(input, grad.reshape(pass.input_shape(input)));
                  }
                });
}

Var mean_squared_error(const Var& prediction, const Var& target) {
  require_alike("mean_squared_error", prediction.value(), target.value());
  require(prediction.shape() == target.shape(), "mean_squared_error: the prediction is ", prediction.shape(),
          " but the target is ", target.shape());
  const DType real = accumulator_of(prediction.dtype());
  const Var error = cast(prediction, real) - cast(target, real);
  return mean(error * error);
}

}  // namespace ft
