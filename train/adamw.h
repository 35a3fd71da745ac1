#pragma once

#include <map>

#include "flashtape/autograd/parameters.h"

namespace ft {

struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
  double weight_decay = 0.1;  // on matrices only
  double clip = 1;            // the largest norm of all gradients together; 0 does not clip
};

// Clips, updates the master weights and rounds them to the model's dtype in one pass, with no read on the
// host.
class AdamW {
 public:
  explicit AdamW(const Parameters& parameters, const AdamWOptions& options = {});

  // Consumes the gradients: the next backward starts from zero. A parameter that got none counts as zeros.
  // If the gradients are not finite, nothing changes.
  void step();
  void set_learning_rate(double rate);

  // These two wait for the GPU.
  double gradient_norm() const;  // of the last step, before clipping
  int steps() const;             // that changed the weights

  // Views of all that it keeps between steps, by name: to save, or to fill from what was saved.
  std::map<std::string, Tensor> state() const;

 private:
  Parameters parameters_;
  AdamWOptions options_;
  Tensor mean_, variance_;  // running averages of the gradient and its square
  // On the device, so that a replayed CUDA graph sees them change.
  Tensor learning_rate_, steps_;
  Tensor factors_;  // of the last step
};

}  // namespace ft
