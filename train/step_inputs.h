#pragma once

#include "flashtape/train/layout.h"
#include "flashtape/train/trainer.h"

namespace ft::detail {

// This rank's part of each step's rows, cut into the batches to accumulate. They stay at the same addresses
// on the device from step to step, where a CUDA graph finds them.
class StepInputs {
 public:
  StepInputs(const Model& model, const TrainOptions& options);

  // Takes the rows of all ranks. Returns whether the addresses have changed, as they do when the shapes
  // change.
  bool load(const Model& model, const NamedTensors& all, const std::optional<ClassSample>& sample, int step);
  bool can_be_replayed() const;  // as a CUDA graph, on what load() has taken
  // The random state of a step, from which each rank drops the elements that one process would.
  random::State random_state(int step) const;

  const std::vector<MicroBatch>& batches() const { return batches_; }
  const Tensor& shares() const { return shares_; }

 private:
  NamedTensors own_part(const NamedTensors& all, int batch) const;
  NamedTensors own_parts(const NamedTensors& all) const;
  bool load_tensors(const NamedTensors& own, Device device, int batch);
  bool load_sample(const std::optional<ClassSample>& sample, Device device);
  bool load_sequences(const Model& model, const NamedTensors& own, int batch);

  TrainOptions options_;
  Layout layout_;
  std::optional<Ring> ring_;
  int64_t first_row_, end_row_;  // this rank's, of each batch
  int64_t pieces_ = 1;           // into which each of those rows is cut
  Pass pass_;
  std::vector<MicroBatch> batches_;
  std::vector<std::optional<Sequences>> sequences_;  // of each batch, if its rows are packed
  std::vector<double> host_shares_;
  Tensor shares_;
};

}  // namespace ft::detail
