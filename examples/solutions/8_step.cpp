// Solutions to the exercises of lesson 8.
#include "../8_step.h"
#include "../checks/exercise.h"

// 8a. The `model` column of the lesson's first table, in bytes, for a model that trains in bf16 with AdamW.
int64_t model_bytes(int64_t parameters) {
  const int bf16_weight = 2, master_weight = 4, gradient = 4, two_averages = 2 * 4;
  return parameters * (bf16_weight + master_weight + gradient + two_averages);
}

// 8b. Changes gpt2's step so that its peak is under 3 GiB. The model, the sequence length and the number of
// tokens in a step must stay the same, so that it learns the same. Smaller batches do it with no more
// arithmetic. step.set_recompute(ft::Recompute::block) would allow larger batches, but adds arithmetic.
void make_it_fit(ft::StepSetup& step) {
  step.training.batch = 2;
  step.training.accumulate = 16;
}

// The checks, and main().
#include "../checks/8_step.h"
