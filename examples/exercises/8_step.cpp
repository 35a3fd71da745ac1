// Lesson 8: a step's memory.
// Replace each todo() with your code, and then run: ./run exercise 8
#include "../8_step.h"
#include "../checks/exercise.h"

// 8a. The `model` column of the lesson's first table, in bytes, for a model that trains in bf16 with AdamW.
int64_t model_bytes(int64_t parameters) {
  todo();  // Your code goes here.
}

// 8b. Changes gpt2's step so that its peak is under 3 GiB. The model, the sequence length and the number of
// tokens in a step must stay the same, so that it learns the same. You can change these:
//   step.training.batch        sequences in a batch; 32 now
//   step.training.accumulate   batches in a step; 1 now
//   step.set_recompute(mode)   ft::Recompute::none, as now, or ft::Recompute::block
void make_it_fit(ft::StepSetup& step) {
  todo();  // Your code goes here.
}

// The checks, and main().
#include "../checks/8_step.h"
