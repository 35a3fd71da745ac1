// One training step, for a loop of your own. Each overload returns the loss without waiting for the GPU. If
// one throws, as when memory runs out, the gradients are zeroed, so the step can be tried again.
#pragma once

#include <span>

#include "flashtape/models/gpt.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/optimizer/optimizer.h"

namespace ft {

// Runs forward, backward and one optimiser step. If the optimiser has a group, each rank passes its own
// batch, and the loss is the mean over all ranks. Ranks that split one model pass the same batch.
Tensor train_step(const Model& model, Optimizer& optimizer, const NamedTensors& batch);
Tensor train_step(const LanguageModel& model, Optimizer& optimizer, const Batch& batch);
// Accumulates the gradients of several batches, one at a time, and then takes one optimiser step. The loss is
// the mean over the scored targets of all of them.
Tensor train_step(const LanguageModel& model, Optimizer& optimizer, std::span<const Batch> batches,
                  const Reading& reading = {});

namespace detail {

// One of the batches that a step accumulates.
struct MicroBatch {
  NamedTensors tensors;
  Pass pass;
};

// `shares` is on the device, and holds each batch's weight in the step's mean loss.
Tensor accumulate_and_update(const Model& model, Optimizer& optimizer, const std::vector<MicroBatch>& batches,
                             const Tensor& shares);
Tensor shares_on_device(const Model& model, const std::vector<double>& shares);

}  // namespace detail
}  // namespace ft
