#pragma once

#include "flashtape/train/trainer.h"

namespace ft {

struct ModelSetup {
  Device device;
  DType dtype;
  int context;  // the tokens in a row of the batches that it will get
};

// A model of your own with its data and its recipe: all that a run, a comparison or a plan needs.
struct Task {
  std::string name;  // for people
  // Makes a new model. ft::random has been seeded, so each call draws the same weights. A plan calls it in a
  // dry run.
  std::function<std::shared_ptr<Model>(const ModelSetup&)> model;
  BatchSource training, held_out;
  TrainOptions recipe{};  // which settings can change

  // Seeds ft::random, calls `model`, and checks what it made.
  std::shared_ptr<Model> make_model(const ModelSetup& setup, uint64_t seed) const;
};

}  // namespace ft
