// The memory and time of a training step. Measuring runs a Trainer on a task's batches.
// Planning predicts the memory by running the same code in a memory::DryRun.
#pragma once

#include <optional>

#include "flashtape/train/inspect/op_log.h"
#include "flashtape/train/tasks/preset.h"
#include "flashtape/train/tasks/task.h"

namespace ft {

// The step to measure or plan: that of `task`, or if there is none, that of a preset's model on random
// tokens.
struct StepSetup {
  GptConfig model{};  // for the preset
  TrainOptions training{.batch = 1};
  Device device = Device::cpu;
  DType dtype = DType::f32;
  Preset preset{};
  std::optional<Task> task{};   // whose recipe `training` replaces
  double warmup_seconds = 0;    // untimed steps run this long after the first step
  int repeats = 1;              // the number of timings; with 0, only the first step runs
  bool keep_gradients = false;  // whether to fill StepMeasurement::gradients
  // Only for planning: the ranks of a job, and how many of them split each layer. With several,
  // `training.ring` and `training.optimizer.shard` count too. The figures are the last rank's, which has the
  // most rows.
  int ranks = 1, tensor = 1;
  std::string pattern{};  // if given, the sample_pattern() that takes the place of the causal mask

  // Returns the setup for a task that has a model, data, and a recipe with a context, as resolve() returns
  // one.
  static StepSetup of(const Task& task, Device device = Device::cpu, DType dtype = DType::f32);
  Task chosen_task() const;  // `task`, or the preset's

  // The getters return the value in `training`, or if that is unset, the one in `model`.
  int context() const;
  Backend attention() const { return training.attention.value_or(model.attention); }
  Recompute recompute() const { return training.recompute.value_or(model.recompute); }
  void set_context(int context) { training.context = context; }
  void set_attention(Backend backend) { training.attention = backend; }
  void set_recompute(Recompute mode) { training.recompute = mode; }
  // Throws, with the reason, if the step cannot run at another sequence length: if the source or the model
  // rejects that, or if the batches' shapes would not change.
  void require_context(int other) const;
  bool can_take_context(int other) const;
  std::shared_ptr<Model> make_model() const;  // whole, however many ranks there are
};

// A buffer that the tape keeps for backward.
struct SavedTensor {
  std::string op, scope, name, shape;  // as given by the first op that saved it
  size_t bytes;
};

struct StepMeasurement {
  // This group of fields describes the first step.
  double loss = 0;
  std::vector<float> gradients;  // the flat gradient buffer, if keep_gradients is set
  std::vector<OpRecord> ops;
  std::vector<SavedTensor> saved;  // largest first
  double first_step_s = 0;

  // The byte counts come from the ledger. These two are read between forward and backward, and saved_bytes
  // includes attention_saved_bytes.
  size_t attention_saved_bytes = 0, saved_bytes = 0;
  size_t logit_bytes = 0;  // the peak memory of the logits
  size_t model_bytes = 0;  // parameters, their gradients and the optimiser's state
  size_t peak_bytes = 0, reserved_bytes = 0;

  double step_ms = 0;                      // the median of the timings
  bool replayed = false;                   // whether the timed steps ran as a CUDA graph
  std::vector<std::string> fp8_weights{};  // as in Trainer
};

// Throws OutOfMemory if the step does not fit.
StepMeasurement measure_step(const StepSetup& setup);

// Predicts measure_step's byte counts, without allocating or computing anything. Returns none if the step
// would exceed `budget` bytes, or has over 2^28 tokens.
std::optional<StepMeasurement> plan_step(const StepSetup& setup, size_t budget = SIZE_MAX);
// Likewise predicts the highest peak of all the steps of a run. Packed rows differ from step to step, so it
// draws those of the run, up to 2^24 tokens, and plans the ones that need the most.
std::optional<size_t> plan_peak(const StepSetup& setup, size_t budget = SIZE_MAX);
// These return the largest batch size or sequence length that fits the budget with all else unchanged, or 0.
// For a text or packed examples, lengths above 64 are tried in multiples of 64. For other data, they are the
// multiples of its own length that it accepts.
int max_batch(StepSetup setup, size_t budget);
int max_context(StepSetup setup, size_t budget);
// Suggests command-line flags that would make a step fit the budget, one suggestion per line.
std::string flags_that_fit(const StepSetup& setup, size_t budget);

// Throws OutOfMemory if the step would exceed the device's limit, without taking any memory. The message says
// where it would fail, what the whole step needs, and which flags would make it fit.
void require_room_for_step(const StepSetup& setup);

// Runs a forward pass in a dry run, and calls `use` with its tape.
void with_planned_tape(const StepSetup& setup, const std::function<void(const Tape&)>& use);

struct OpTime {
  std::string op;
  bool backward;
  int calls = 0;
  double ms = 0;
  // A roofline estimate: the longer of the time to move its bytes at measure_copy_rate() and the time to do
  // its FLOPs at measure_product_rate().
  double floor_ms = 0;
};

// Returns the ops of one step after warm-up, run without a CUDA graph.
std::vector<OpRecord> log_step(const StepSetup& setup);
// Returns log_step's records summed by op, slowest first.
std::vector<OpTime> profile_step(const StepSetup& setup);

namespace detail {
// A new model of the setup's, in a trainer that never finishes.
Trainer make_trainer(const StepSetup& setup);
}  // namespace detail

}  // namespace ft
