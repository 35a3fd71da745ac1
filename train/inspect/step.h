// The memory and time of a training step: measured by running a Trainer on random tokens, or planned by a dry
// run of the same code.
#pragma once

#include <optional>

#include "flashtape/train/inspect/op_log.h"
#include "flashtape/train/trainer.h"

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

  double step_ms = 0;  // the median
};

// Throws OutOfMemory if the step does not fit.
StepMeasurement measure_step(const StepSetup& setup);

// The bytes of measure_step, with nothing allocated or computed. None if the step would not fit the budget,
// or has over 2^28 tokens.
std::optional<StepMeasurement> plan_step(StepSetup setup, size_t budget = SIZE_MAX);
// The largest that fits the budget with all else as it is, or 0. Contexts go in steps of 64 from there on.
int max_batch(StepSetup setup, size_t budget);
int max_context(StepSetup setup, size_t budget);
// Flags with which a step that is too large would fit, a line for each.
std::string flags_that_fit(const StepSetup& setup, size_t budget);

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
