// The optimiser, with AdamW, Muon, SGD and sparse RMSProp as update rules, gradient clipping, parameter
// groups and data-parallel training.
#pragma once

#include <map>
#include <variant>

#include "flashtape/autograd/parameters.h"
#include "flashtape/core/parallel/group.h"

namespace ft {

class Tape;

struct AdamWRule {
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
};

// Muon updates a matrix along its orthogonalised momentum.
struct MuonRule {
  double momentum = 0.95;
  double scale = 0.6;       // the RMS of an update, as a multiple of the learning rate
  int iterations = 5;       // Newton-Schulz steps; fewer are faster, but leave small singular values smaller
  bool even_rows = false;   // normalises each row of the update to that same RMS
  int momentum_warmup = 0;  // steps over which the momentum rises linearly from 0.85
};

// RMSProp that skips each element whose gradient is zero, for embedding tables of which a batch reads few
// rows. It moves far fewer bytes than AdamW, and keeps half the state.
struct SparseRmsRule {
  double beta = 0.99;
  double epsilon = 1e-10;
};

// Stochastic gradient descent. With a momentum of 0, it keeps no state.
struct SgdRule {
  double momentum = 0;
  bool nesterov = false;
};

using UpdateRule = std::variant<AdamWRule, MuonRule, SgdRule, SparseRmsRule>;

// Parameters that have settings of their own. Unset fields follow the OptimizerOptions.
struct ParameterGroup {
  Parameters::Selector parameters;
  std::optional<UpdateRule> rule{};
  double rate_scale = 1;                 // multiplies the optimiser's learning rate
  std::optional<double> weight_decay{};  // if set, applies to the whole group, vectors included
  // If it is not 0, Muon treats each block of this many rows as a matrix of its own, such as each head of q,
  // k and v.
  int64_t muon_rows = 0;
};

struct OptimizerOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
  double weight_decay = 0.1;  // on matrices only; under every rule, it is decoupled from the gradient
  double clip = 1;            // the maximum global gradient norm; 0 turns clipping off
  // Uses Muon for the weights of linear layers. All other parameters still get AdamW.
  bool muon = false;
  MuonRule muon_rule{};
  // The ranks that train the model together; step() sums their gradients. With `shard` (ZeRO-1), each rank
  // keeps optimiser state only for its shard of the parameters, updates that shard, and sends it to the
  // others. If the model is split over tensor ranks, the group includes those, and each of them is sharded.
  Group group{};
  bool shard = false;

  // A parameter belongs to the first of these groups that selects it, if any does.
  std::vector<ParameterGroup> parameter_groups{};
  // Called with skipped_steps() after a step is skipped; on the GPU, possibly some steps later. By default, a
  // warning goes to stderr after 1, 10, 100... skipped steps.
  std::function<void(int skipped_steps)> on_skip{};
  bool keeps_average = false;  // reserves a copy of the master weights for update_average()
};

// Each step clips the gradients, updates the master weights and rounds them to the model's dtype, without
// waiting for the GPU. Frozen parameters are left alone. Copies of an Optimizer share its state.
class Optimizer {
 public:
  explicit Optimizer(const Parameters& parameters, const OptimizerOptions& options = {});

  // Updates the weights and clears the gradients, so the next backward starts from zero. A parameter that got
  // no gradient is updated with a gradient of zero. If the gradients are not finite, the step is skipped: the
  // weights and the state do not change, and `on_skip` reports it.
  void step();
  void set_learning_rate(double rate);
  // With several ranks, overlaps communication with backward: each gradient starts to be summed as soon as
  // this tape has finished it, instead of in step(). It must be the step's last tape, and every rank must
  // have run the same ops on it.
  void sum_gradients_during(Tape& tape);

  // Moves an average of the weights this share of the way to the weights. The first call sets it to them.
  void update_average(double share);
  // Moves the weights this share of the way to that average, if there is one, and then forgets it.
  void move_to_average(double share);

  // These three wait for the GPU.
  double gradient_norm() const;  // the last step's global norm, before clipping
  int steps() const;             // the number of steps that were not skipped
  int skipped_steps() const;

  // Returns the optimiser's state by name, in a layout that does not depend on the ranks. With sharding or a
  // split model, every rank must call it, and rank 0 gets copies on the CPU. Otherwise the tensors are views.
  std::map<std::string, Tensor> state() const;
  // Restores that state. It calls read(name, tensor) for each tensor, and `read` must fill the tensor.
  void load_state(const std::function<void(const std::string&, const Tensor&)>& read);

  const Parameters& parameters() const;
  const OptimizerOptions& options() const;
  // The offset of each shard in the flat buffers, followed by the end of the last shard.
  const std::vector<int64_t>& shard_starts() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

using AdamW = Optimizer;  // With the default options, an Optimizer is AdamW.

}  // namespace ft
