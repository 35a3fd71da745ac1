#pragma once

#include <map>

#include "flashtape/autograd/parameters.h"
#include "flashtape/ops/parallel/group.h"

namespace ft {

struct OptimizerOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
  double weight_decay = 0.1;  // on matrices only
  double clip = 1;            // the largest norm of all gradients together; 0 does not clip
  // Muon steps the weights of linear layers along their orthogonalised momentum. All else still gets AdamW.
  bool muon = false;
  double muon_momentum = 0.95;
  double muon_scale = 0.6;  // the root mean square of such a step, in learning rates
  // The ranks that train the model together; train_step sums their gradients. With `shard` (ZeRO-1), each
  // keeps the state of its part of the parameters only, updates that part, and sends it to the others.
  Group group{};
  bool shard = false;
};

// AdamW, or Muon. It clips, updates the master weights and rounds them to the model's dtype in one pass, with
// no read on the host.
class Optimizer {
 public:
  explicit Optimizer(const Parameters& parameters, const OptimizerOptions& options = {});

  // Consumes the gradients: the next backward starts from zero. A parameter that got none counts as zeros.
  // If the gradients are not finite, nothing changes.
  void step();
  void set_learning_rate(double rate);

  // These two wait for the GPU.
  double gradient_norm() const;  // of the last step, before clipping
  int steps() const;             // that changed the weights

  // All that it keeps between steps, by name, whatever the shards. With them, every rank must call it, and
  // rank 0 gets copies on the CPU; without, they are views.
  std::map<std::string, Tensor> state() const;
  // Calls read(name, tensor) to have tensors of that state filled.
  void load_state(const std::function<void(const std::string&, const Tensor&)>& read);

  const Parameters& parameters() const { return parameters_; }
  const OptimizerOptions& options() const { return options_; }
  // Where each shard starts in the flat buffers, and then where the last ends.
  const std::vector<int64_t>& shard_starts() const { return starts_; }

 private:
  template <class T>
  void adamw_step();
  template <class T>
  void muon_step(const Parameters::Entry& entry);
  void share_weights() const;
  Tensor gathered(const Tensor& own, int64_t first) const;

  Parameters parameters_;
  OptimizerOptions options_;
  std::vector<int64_t> starts_;
  int64_t muon_end_;                   // in the flat buffers; AdamW has what follows
  int64_t begin_, adamw_begin_, end_;  // of this rank's shard
  Tensor mean_, variance_;  // running averages of the gradient, and from adamw_begin_ on, of its square
  // On the device, so that a replayed CUDA graph sees them change.
  Tensor learning_rate_, steps_;
  Tensor factors_;  // of the last step
};

using AdamW = Optimizer;  // which is what it is by default

}  // namespace ft
