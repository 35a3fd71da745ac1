#include "flashtape/ops/loss/loss.h"

#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/loss/formulas.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

Var cross_entropy(const Var& logits, const Tensor& targets, std::optional<int64_t> classes) {
  require_floating("cross_entropy", logits.value());
  require(
      logits.rank() >= 1 && targets.dtype() == DType::i32 && targets.shape() == logits.shape().without(-1),
      "cross_entropy: expected logits [..., C] and i32 targets [...], got ", logits.value(), " and ",
      targets);
  const int64_t asked = classes.value_or(logits.dim(-1));
  require(1 <= asked && asked <= logits.dim(-1), "cross_entropy: ", asked, " classes do not fit logits ",
          logits.shape());
  const auto scored = static_cast<int>(asked);
  const Device device = logits.device();
  const Tensor x = dense(logits.value());
  const Tensor ids = targets.to(device).contiguous();
  const Tensor log_sums = Tensor::empty({ids.numel()}, accumulator_of(x.dtype()), device);
  const Tensor terms = Tensor::empty({ids.numel(), 2}, log_sums.dtype(), device);
  dispatch_floating(x.dtype(), [&]<class T>() {
    for_each_row(x, CrossEntropyForward<T>{scored, IndexCheck("cross_entropy: target", scored, device),
                                           x.data<T>(), ids.data<int32_t>(), log_sums.mutable_data<Real<T>>(),
                                           terms.mutable_data<Real<T>>()});
  });
  IndexCheck::finish();
  const Tensor totals = sum_to(terms, {2});
  const Tensor count = (relu(Var(totals.select(0, 1)) - 1) + 1).value();  // at least 1
  const Tensor loss = (Var(totals.select(0, 0)) / count).value();

  const auto derivative = [scored](Backward& pass) {
    const Tensor dx = Tensor::like(pass.saved("logits"));
    dispatch_floating(dx.dtype(), [&]<class T>() {
      using R = Real<T>;
      for_each_row(dx, CrossEntropyBackward<T>{
                           scored, pass.saved("logits").data<T>(), pass.saved("targets").data<int32_t>(),
                           pass.saved("log_sums").data<R>(), pass.saved("count").data<R>(),
                           pass.output_grad().data<R>(), dx.mutable_data<T>()});
    });
    pass.add_grad(0, dx);
  };
  return record("cross_entropy", {logits}, loss,
                {{"logits", x}, {"targets", ids}, {"log_sums", log_sums}, {"count", count}}, derivative);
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
