// Task, which bundles a model of your own with its data and its training options. That is all that a Run, a
// Comparison or a memory plan needs.
#pragma once

#include "flashtape/train/trainer.h"

namespace ft {

// What Task::model is asked to build.
struct ModelSetup {
  Device device;
  DType dtype;
  int context;  // the sequence length of the batches that the model will get
};

struct Task {
  std::string name;  // shown to the user
  // Makes a new model. ft::random is seeded first, so each call draws the same weights. To plan memory, it is
  // called within a memory::DryRun.
  std::function<std::shared_ptr<Model>(const ModelSetup&)> model;
  BatchSource training, held_out;  // the training data and the validation data
  TrainOptions recipe{};           // the default options, which flags and Settings can override

  // Seeds ft::random and calls `model`. Throws unless that returns a model with the requested device and
  // dtype.
  std::shared_ptr<Model> make_model(const ModelSetup& setup, uint64_t seed) const;
};

}  // namespace ft
