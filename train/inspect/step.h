// The memory and time of a training step: measured by running a Trainer on random tokens or on a task's
// batches, or planned by a dry run of the same code.
#pragma once

#include <optional>

#include "flashtape/models/lora.h"
#include "flashtape/train/inspect/op_log.h"
#include "flashtape/train/preset.h"
#include "flashtape/train/task.h"

namespace ft {

struct StepSetup {
  GptConfig model;
  TrainOptions training{.batch = 1};
  Device device = Device::cpu;
  DType dtype = DType::f32;
  std::optional<Dataset> data{};  // instead of random tokens
  double warmup_seconds = 0;      // after the first step, before timing
  int repeats = 1;                // with 0, the first step is the only one
  bool keep_gradients = false;
  std::optional<Task> task{};  // instead of the GPT and its tokens
  Preset preset{};             // which makes the model from its config
  // The folder of a model to load instead, whose config `model` must be. A plan reads none of its weights.
  std::optional<std::filesystem::path> init{};
  std::string base{};                 // as in LoadOptions
  std::optional<LoraOptions> lora{};  // freezes the GPT, and trains such an adapter

  // With the task's recipe, which must have a context.
  static StepSetup of(const Task& task, Device device = Device::cpu, DType dtype = DType::f32);

  // What the step uses: the training options' values, or else those of the GPT's config. The setters change
  // both.
  int context() const;
  Backend attention() const { return training.attention.value_or(model.attention); }
  Recompute recompute() const { return training.recompute.value_or(model.recompute); }
  void set_context(int context);
  void set_attention(Backend backend) { training.attention = model.attention = backend; }
  void set_recompute(Recompute mode) { training.recompute = model.recompute = mode; }
  // False if a task's source or model refuses that context, or if its batches would have the shapes that they
  // have now; and false past the learned positions of a model that is loaded.
  bool can_take_context(int other) const;
  std::shared_ptr<Model> make_model() const;
};

struct SavedTensor {
  std::string op, scope, name, shape;  // of the first op that saved it
  size_t bytes;
};

struct StepMeasurement {
  // Of the first step.
  double loss = 0;
  std::vector<float> gradients;  // all of them, if they were asked for
  std::vector<OpRecord> ops;
  std::vector<SavedTensor> saved;  // largest first
  double first_step_s = 0;

  // From the ledger. These two are read between forward and backward.
  size_t attention_saved_bytes = 0, saved_bytes = 0;
  size_t logit_bytes = 0;  // the most at once
  size_t model_bytes = 0;  // parameters, their gradients and the optimiser's state
  size_t peak_bytes = 0, reserved_bytes = 0;

  double step_ms = 0;                      // the median
  bool replayed = false;                   // whether those steps ran as a CUDA graph
  std::vector<std::string> fp8_weights{};  // as in Trainer
};

// Throws OutOfMemory if the step does not fit.
StepMeasurement measure_step(const StepSetup& setup);

// The bytes of measure_step, with nothing allocated or computed. None if the step would not fit the budget,
// or has over 2^28 tokens.
std::optional<StepMeasurement> plan_step(StepSetup setup, size_t budget = SIZE_MAX);
// The largest that fits the budget with all else as it is, or 0. A GPT's contexts go in steps of 64 from
// there on, and a task's in multiples of its own that it can take.
int max_batch(StepSetup setup, size_t budget);
int max_context(StepSetup setup, size_t budget);
// Flags with which a step that is too large would fit, a line for each.
std::string flags_that_fit(const StepSetup& setup, size_t budget);

// The tape of a forward pass, from a dry run.
void with_planned_tape(const StepSetup& setup, const std::function<void(const Tape&)>& use);

struct OpTime {
  std::string op;
  bool backward;
  int calls = 0;
  double ms = 0;
  // The longer of moving its bytes at a large copy's rate and doing its products at a large product's.
  double floor_ms = 0;
};

// The ops of a steady step, run without a graph.
std::vector<OpRecord> log_step(const StepSetup& setup);
// Those, added up by op, slowest first.
std::vector<OpTime> profile_step(const StepSetup& setup);

}  // namespace ft
