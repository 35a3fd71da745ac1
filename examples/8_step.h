// The training steps that lesson 8 compares.
#pragma once

#include <flashtape/flashtape.h>

// One step of a preset as the race trains it: on the GPU, in bf16, with a vocabulary of 16,384 tokens.
inline ft::StepSetup race_step(const ft::Preset& preset) {
  ft::GptConfig config = preset.config();
  config.vocab = 16384;
  return {.model = config,
          .training = preset.recipe(config),
          .device = ft::Device::cuda,
          .dtype = ft::DType::bf16,
          .preset = preset};
}

inline int64_t tokens_in(const ft::StepSetup& step) {
  return int64_t{step.training.batch} * step.training.accumulate * step.context();
}

inline int64_t parameters_in(const ft::StepSetup& step) {
  const ft::memory::DryRun dry_run;
  return step.make_model()->parameters().element_count();
}

// Runs the step as a dry run, which needs no GPU.
inline ft::StepMeasurement planned(const ft::StepSetup& step) {
  const std::optional<ft::StepMeasurement> plan = ft::plan_step(step);
  if (!plan) ft::fail("the step is too large to plan");
  return *plan;
}

// The floating-point operations in a step's matrix products.
inline double flops_in(const ft::StepMeasurement& plan) {
  double flops = 0;
  for (const ft::OpRecord& op : plan.ops) flops += op.flops;
  return flops;
}
