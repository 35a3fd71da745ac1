#pragma once

#include <map>
#include <variant>

#include "flashtape/autograd/parameters.h"
#include "flashtape/ops/parallel/group.h"

namespace ft {

class Tape;

struct AdamWRule {
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
};

// Steps a matrix along its orthogonalised momentum.
struct MuonRule {
  double momentum = 0.95;
  double scale = 0.6;       // the root mean square of a step, in learning rates
  int iterations = 5;       // of Newton-Schulz; fewer are faster, and leave the small singular values smaller
  bool even_rows = false;   // gives each row of the step that same root mean square
  int momentum_warmup = 0;  // steps over which the momentum rises in a line from 0.85
};

// For tables of which a batch reads few rows. It is RMSProp that passes over each element whose gradient is
// zero, so it moves far fewer bytes than AdamW, and keeps half the state.
struct SparseRmsRule {
  double beta = 0.99;
  double epsilon = 1e-10;
};

// With a momentum of 0, it keeps no state.
struct SgdRule {
  double momentum = 0;
  bool nesterov = false;
};

using UpdateRule = std::variant<AdamWRule, MuonRule, SgdRule, SparseRmsRule>;

// Parameters that have settings of their own. What a group leaves unset is as the optimiser's options say.
struct ParameterGroup {
  Parameters::Selector parameters;
  std::optional<UpdateRule> rule{};
  double rate_scale = 1;                 // multiplies the optimiser's learning rate
  std::optional<double> weight_decay{};  // applies to all of the group, vectors too
};

struct OptimizerOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double epsilon = 1e-8;
  double weight_decay = 0.1;  // on matrices only; under every rule, it is decoupled from the gradient
  double clip = 1;            // the largest norm of all gradients together; 0 does not clip
  // Muon steps the weights of linear layers. All else still gets AdamW.
  bool muon = false;
  double muon_momentum = 0.95;
  double muon_scale = 0.6;
  // The ranks that train the model together; step() sums their gradients. With `shard` (ZeRO-1), each
  // keeps the state of its part of the parameters only, updates that part, and sends it to the others.
  Group group{};
  bool shard = false;

  // A parameter belongs to the first of these that chooses it, if any does.
  std::vector<ParameterGroup> parameter_groups{};
  // Called with skipped_steps() when that has grown; on the GPU, possibly some steps later. By default, a
  // warning goes to stderr after 1, 10, 100... skipped steps.
  std::function<void(int skipped_steps)> on_skip{};
  // As in MuonRule.
  int muon_iterations = 5;
  bool muon_even_rows = false;
  int muon_warmup = 0;
};

// Clips the gradients, updates the master weights and rounds them to the model's dtype, with no read on the
// host. It leaves frozen parameters alone. Copies of an Optimizer share its state.
class Optimizer {
 public:
  explicit Optimizer(const Parameters& parameters, const OptimizerOptions& options = {});

  // Consumes the gradients: the next backward starts from zero. A parameter that got none counts as zeros.
  // If the gradients are not finite, the step is skipped: nothing changes, and `on_skip` reports it.
  void step();
  void set_learning_rate(double rate);
  // With several ranks, starts to sum each gradient as soon as this tape's backward has finished it, instead
  // of in step(). It must be the step's last tape, and every rank must have run the same ops on it.
  void sum_gradients_during(Tape& tape);

  // These three wait for the GPU.
  double gradient_norm() const;  // of the last step, before clipping
  int steps() const;             // that changed the weights
  int skipped_steps() const;

  // All that it keeps between steps, by name, whatever the shards. With them, every rank must call it, and
  // rank 0 gets copies on the CPU; without, they are views.
  std::map<std::string, Tensor> state() const;
  // Calls read(name, tensor) to have tensors of that state filled.
  void load_state(const std::function<void(const std::string&, const Tensor&)>& read);

  const Parameters& parameters() const;
  const OptimizerOptions& options() const;
  // Where each shard starts in the flat buffers, and then where the last ends.
  const std::vector<int64_t>& shard_starts() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

using AdamW = Optimizer;  // which is what it is by default

}  // namespace ft
