// One training step, for a loop of your own. It returns the loss without waiting for the GPU. If it
// throws, as when memory runs out, the gradients are zeroed, so the step can be tried again.
#pragma once

#include "flashtape/models/model.h"
#include "flashtape/train/optimizer/optimizer.h"

namespace ft {

// Runs forward, backward and one optimiser step. If the optimiser has a group, each rank passes its own
// batch, and the loss is the mean over all ranks. Ranks that split one model pass the same batch.
Tensor train_step(const Model& model, Optimizer& optimizer, const NamedTensors& batch);

namespace detail {

// One of the batches that a step accumulates.
struct MicroBatch {
  NamedTensors tensors;
  Pass pass;
};

// Scalars on the device.
struct StepResult {
  Tensor loss;
  std::map<std::string, Tensor> metrics{};
};

// `shares` is on the device, and holds each batch's weight in the step's means.
StepResult accumulate_and_update(const Model& model, Optimizer& optimizer,
                                 const std::vector<MicroBatch>& batches, const Tensor& shares);
Tensor shares_on_device(const Model& model, const std::vector<double>& shares);

}  // namespace detail
}  // namespace ft
