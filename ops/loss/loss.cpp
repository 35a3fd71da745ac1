#include "flashtape/ops/loss/loss.h"

#include "flashtape/ops/loss/row_losses.h"

namespace ft {

using namespace detail;

namespace {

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

}  // namespace

Var cross_entropy(const Var& logits, const Tensor& targets, std::optional<int64_t> classes) {
  require_floating("cross_entropy", logits.value());
  const RowLosses losses("cross_entropy", logits.shape(), logits.value(), targets, classes);
  const Tensor x = dense(logits.value());
  losses.add(x, 0, false);
  const auto [loss, count] = losses.mean();
  const auto derivative = [scored = losses.classes](Backward& pass) {
    add_logit_gradients(pass, scored, mapped(Quotient(), pass.output_grad(), pass.saved("count")));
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

Var with_penalty(const Var& x, const Var& penalty) {
  require_floating("with_penalty", x.value());
  require_floating("with_penalty", penalty.value());
  require(penalty.rank() == 0 && penalty.device() == x.device(), "with_penalty: expected a scalar on ",
          x.device(), ", got ", penalty.value(), "; take its mean");
  return record("with_penalty", {x, penalty}, x.value(), {}, [](Backward& pass) {
    const Tensor &dy = pass.output_grad(), &weight = pass.loss_grad();
    pass.add_grad(0, dy);
    pass.add_grad(1, weight.defined() ? weight.reshape({}) : Tensor::full({}, 1, dy.dtype(), dy.device()));
  });
}

Var mean_squared_error(const Var& prediction, const Var& target) {
  require_alike("mean_squared_error", prediction.value(), target.value());
  require(prediction.shape() == target.shape(), "mean_squared_error: the prediction is ", prediction.shape(),
          " but the target is ", target.shape());
  const Tensor &a = prediction.value(), &b = target.value();
  const SquaredError share{Number(1 / static_cast<double>(a.numel()))};
  const Tensor loss = sum_of(share, {}, a, b);
  if (a.numel() == 0) loss.fill(NAN);  // as mean() gives
  return record(
      "mean_squared_error", {prediction, target}, loss, {{"a", a}, {"b", b}}, [share](Backward& pass) {
        const Gradients<SquaredError> formula{share};
        const Loops loops = compile<3>(formula);
        add_elementwise_grads(pass, pass.output_grad().broadcast_to(pass.input_shape(0)), loops, loops);
      });
}

}  // namespace ft
