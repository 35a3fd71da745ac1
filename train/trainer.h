#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "flashtape/models/gpt.h"
#include "flashtape/train/adamw.h"
#include "flashtape/train/data/dataset.h"

namespace ft {

struct TrainOptions {
  int steps = 2000;
  int batch = 12;
  int accumulate = 1;        // batches to a step
  int context = 0;           // tokens in a window; 0 is the model's context
  AdamWOptions optimizer{};  // its learning rate is the peak of the schedule
  int warmup_steps = 100;
  double final_rate_fraction = 0.1;
  int eval_every = 250;                     // 0: only after the last step
  int log_every = 10;                       // a report waits for the GPU, so not every step makes one
  uint64_t seed = 0;                        // of the batches and of dropout
  std::optional<int32_t> document_start{};  // the token that keeps packed documents apart: see Gpt::loss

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
  double gradient_norm = 0;
  double tokens_per_s = 0;  // evaluation left out
  double seconds_left = 0;
  size_t peak_bytes = 0;
};

struct Evaluation {
  double loss = 0;
  int64_t tokens = 0;  // that were predicted
  double done = 0;     // the share of the windows that this covers
};

struct EvaluateOptions {
  int batch = 16;
  int context = 0;                                       // 0 is the model's
  std::optional<int64_t> most_windows{};                 // then they are spread evenly over the text
  std::function<bool(const Evaluation&)> on_progress{};  // returning false ends the evaluation there
  std::optional<int32_t> document_start{};
};

// The mean loss over consecutive windows.
Evaluation evaluate(const Gpt& model, const Dataset& data, const EvaluateOptions& options = {});

// Forward, backward and one update. Returns the loss, without waiting for the GPU.
Tensor train_step(const Gpt& model, AdamW& optimizer, const Batch& batch);
// The same with one batch in memory at a time. The loss is the mean over all their counted targets.
Tensor train_step(const Gpt& model, AdamW& optimizer, std::span<const Batch> batches,
                  std::optional<int32_t> document_start = {});

// A step depends only on the weights, the optimiser's state and its own number, so those three resume a run.
class Trainer {
 public:
  Trainer(Gpt model, Dataset training, Dataset held_out, const TrainOptions& options, int steps_done = 0);

  // Starts the next step. Returns whether a report is due: after the first, the last, and as the options say.
  bool step();
  // Waits for the steps so far, and evaluates if that is due. Throws if a loss or a gradient was not finite.
  TrainReport report(const std::function<bool(const Evaluation&)>& on_evaluation = {});

  int steps_done() const { return step_; }
  bool finished() const { return step_ >= options_.steps; }
  const AdamW& optimizer() const { return optimizer_; }

 private:
  bool evaluates() const;
  void require_finite() const;

  Gpt model_;
  Dataset training_, held_out_;
  TrainOptions options_;
  AdamW optimizer_;
  int first_step_, step_;
  Tensor loss_, loss_sum_;  // the sum stays not finite once a loss was
  // In seconds. The first step loads kernels and maps memory, so the rate leaves it out.
  double started_, resumed_ = 0, first_seconds_ = 0, step_seconds_ = 0;
};

// Trains `model` and returns the last report. If `on_report` returns false, training stops there.
TrainReport train(const Gpt& model, const Dataset& training, const Dataset& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report = {});

}  // namespace ft
