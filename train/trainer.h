#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "flashtape/models/gpt.h"
#include "flashtape/train/adamw.h"
#include "flashtape/train/dataset.h"

namespace ft {

struct TrainOptions {
  int steps = 2000;
  int batch = 12;
  AdamWOptions optimizer{};  // its learning rate is the peak of the schedule
  int warmup_steps = 100;
  double final_rate_fraction = 0.1;
  int eval_every = 250;  // 0: only after the last step
  uint64_t seed = 0;     // of the batches and of dropout

  // The recipe of "tiny", "small" or "gpt2".
  static TrainOptions preset(std::string_view name);

  // For steps from 1: it rises in a line through the warm-up, and then falls along a cosine.
  double learning_rate(int step) const;
};

struct TrainReport {
  int step = 0;
  double train_loss = 0;  // of this step's batch
  // On steps that evaluate. It covers the whole held-out text after the last step, and before that at most
  // 100 batches spread evenly over it.
  std::optional<double> val_loss{};
  double learning_rate = 0;
  double tokens_per_s = 0;  // evaluation left out
  double seconds_left = 0;
  size_t peak_bytes = 0;
};

// Trains `model` and returns the last report. `on_report` is called after the first step and every tenth, and
// after each evaluation; if it returns false, training stops there. A loss or a gradient that is not finite
// throws.
TrainReport train(const Gpt& model, const Dataset& training, const Dataset& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report = {});

// Forward, backward and one update. Returns the loss, without waiting for the GPU.
Tensor train_step(const Gpt& model, AdamW& optimizer, const Batch& batch);

struct Evaluation {
  double loss = 0;
  int64_t tokens = 0;  // that were predicted
};

struct EvaluateOptions {
  int batch = 16;
  std::optional<int64_t> most_windows{};  // then they are spread evenly over the text
  std::function<void(const Evaluation&)> on_progress{};
};

// The mean loss over consecutive windows of the model's context.
Evaluation evaluate(const Gpt& model, const Dataset& data, const EvaluateOptions& options = {});

}  // namespace ft
