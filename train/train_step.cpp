#include "flashtape/train/train_step.h"

#include "flashtape/ops/arithmetic/arithmetic.h"

namespace ft {

using detail::MicroBatch;

namespace {

// Adds each batch's gradients, and returns the means of them all.
detail::StepResult accumulate(const Model& model, Optimizer& optimizer,
                              const std::vector<MicroBatch>& batches, const Tensor& shares) {
  detail::StepResult result;
  for (int64_t i = 0; i < std::ssize(batches); ++i) {
    std::map<std::string, Tensor> metrics;
    Pass given = batches[i].pass;
    given.on_metric = [&](const std::string& name, const Var& value) { metrics[name] = value.value(); };
    Tape tape;
    if (i + 1 == std::ssize(batches)) optimizer.sum_gradients_during(tape);
    const Var loss =
        detail::run_with(given, [&](const Pass& pass) { return model.loss(batches[i].tensors, pass); });
    require(loss.defined() && loss.value().numel() == 1, "a model's loss must be one number, got ",
            loss.value(), "; take its mean");
    const Tensor share = shares.select(0, i);
    tape.backward(loss, share.reshape(loss.shape()));
    const auto add = [&](Tensor& total, const Tensor& value) {
      const Var term = Var(value.reshape({}).to(share.dtype()).to(share.device())) * share;
      total = (total.defined() ? total + term : term).value();
    };
    add(result.loss, loss.value());
    for (const auto& [name, value] : metrics) add(result.metrics[name], value);
  }
  return result;
}

}  // namespace

Tensor detail::shares_on_device(const Model& model, const std::vector<double>& shares) {
  return Tensor::from(shares).to(accumulator_of(model.dtype())).to(model.device());
}

detail::StepResult detail::accumulate_and_update(const Model& model, Optimizer& optimizer,
                                                 const std::vector<MicroBatch>& batches,
                                                 const Tensor& shares) {
  try {
    StepResult result = accumulate(model, optimizer, batches, shares);
    const Group& group = optimizer.options().group;
    group.all_reduce(result.loss).wait();
    for (const auto& [name, value] : result.metrics) group.all_reduce(value).wait();
    optimizer.step();
    return result;
  } catch (...) {
    optimizer.parameters().zero_grad();
    throw;
  }
}

Tensor train_step(const Model& model, Optimizer& optimizer, const NamedTensors& batch) {
  const Group& group = optimizer.options().group;
  // On one rank, a batch on the GPU need not be read.
  const double own = group.size() > 1 ? model.count(batch.to(Device::cpu)) : 1, all = group.sum(own);
  const MicroBatch whole{
      detail::batch_for(model, batch, model.is_dynamic() ? static_cast<int>(optimizer.steps()) + 1 : 1),
      detail::pass_for_batch({.training = true}, model, batch)};
  return detail::accumulate_and_update(model, optimizer, {whole},
                                       detail::shares_on_device(model, {all > 0 ? own / all : 0}))
      .loss;
}

}  // namespace ft
