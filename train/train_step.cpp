#include "flashtape/train/train_step.h"

#include <numeric>

#include "flashtape/ops/arithmetic/arithmetic.h"

namespace ft {

using detail::MicroBatch;

namespace {

// Adds each batch's gradients, and returns the loss of them all.
Tensor accumulate(const Model& model, Optimizer& optimizer, const std::vector<MicroBatch>& batches,
                  const Tensor& shares) {
  Var total;
  for (int64_t i = 0; i < std::ssize(batches); ++i) {
    Tape tape;
    if (i + 1 == std::ssize(batches)) optimizer.sum_gradients_during(tape);
    const Var loss = detail::run_with(batches[i].pass,
                                      [&](const Pass& pass) { return model.loss(batches[i].tensors, pass); });
    require(loss.defined() && loss.value().numel() == 1, "a model's loss must be one number, got ",
            loss.value(), "; take its mean");
    const Tensor share = shares.select(0, i);
    tape.backward(loss, share.reshape(loss.shape()));
    const Var term = Var(loss.value().reshape({}).to(share.dtype())) * share;
    total = total.defined() ? total + term : term;
  }
  return total.value();
}

Tensor step_on(const Model& model, Optimizer& optimizer, std::vector<MicroBatch> batches) {
  require(!batches.empty(), "train_step: there is no batch");
  const Group& group = optimizer.options().group;
  const bool is_divided =
      batches.size() > 1 || group.size() > 1;  // If not, a batch on the GPU need not be read.
  std::vector<double> shares;
  for (MicroBatch& batch : batches) {
    shares.push_back(is_divided ? model.count(batch.tensors.to(Device::cpu)) : 1);
    batch.pass = detail::pass_for_batch(batch.pass, model, batch.tensors);
    batch.tensors = batch.tensors.to(model.device());
  }
  const double all = group.sum(std::accumulate(shares.begin(), shares.end(), 0.0));
  for (double& share : shares) share = all > 0 ? share / all : 0;
  return detail::accumulate_and_update(model, optimizer, batches, detail::shares_on_device(model, shares));
}

}  // namespace

Tensor detail::shares_on_device(const Model& model, const std::vector<double>& shares) {
  return Tensor::from(shares).to(accumulator_of(model.dtype())).to(model.device());
}

Tensor detail::accumulate_and_update(const Model& model, Optimizer& optimizer,
                                     const std::vector<MicroBatch>& batches, const Tensor& shares) {
  try {
    Tensor loss = accumulate(model, optimizer, batches, shares);
    optimizer.options().group.all_reduce(loss).wait();
    optimizer.step();
    return loss;
  } catch (...) {
    optimizer.parameters().zero_grad();
    throw;
  }
}

Tensor train_step(const Model& model, Optimizer& optimizer, const NamedTensors& batch) {
  return step_on(model, optimizer, {{batch, {.training = true}}});
}

Tensor train_step(const LanguageModel& model, Optimizer& optimizer, const Batch& batch) {
  return train_step(model, optimizer, std::span(&batch, 1));
}

Tensor train_step(const LanguageModel& model, Optimizer& optimizer, std::span<const Batch> batches,
                  const Reading& reading) {
  std::vector<MicroBatch> named;
  for (const Batch& batch : batches)
    named.push_back({{{"inputs", batch.inputs}, {"targets", batch.targets}},
                     reading.pass_for(batch.inputs, model.device(), true)});
  return step_on(model, optimizer, std::move(named));
}

}  // namespace ft
