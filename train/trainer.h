#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "flashtape/models/gpt.h"
#include "flashtape/ops/parallel/ring.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/optimizer/optimizer.h"

namespace ft {
namespace detail {
class Replay;
constexpr int kInterimBatches = 100;  // the most that an evaluation before the last step takes
}  // namespace detail

struct TrainOptions {
  int steps = 2000;
  int batch = 12;
  int accumulate = 1;            // batches to a step
  int context = 0;               // tokens in a window; 0 is the model's context
  OptimizerOptions optimizer{};  // its learning rate is the peak of the schedule
  int warmup_steps = 100;
  double final_rate_fraction = 0.1;
  int eval_every = 250;                     // 0: only after the last step
  int log_every = 10;                       // a report waits for the GPU, so not every step makes one
  uint64_t seed = 0;                        // of the batches and of dropout
  std::optional<int32_t> document_start{};  // the token that keeps packed documents apart: see Gpt::loss
  // On the GPU, replays the step as a CUDA graph, with the same results. Packed documents, which change the
  // kernels' sizes, several ranks and an Observer turn it off.
  bool graph = true;
  // With several ranks in optimizer.group, `batch` is that of them all. This many share each sequence.
  int ring = 1;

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
  Group group{};  // whose ranks take turns at the batches
};

// The mean loss over consecutive windows.
Evaluation evaluate(const Gpt& model, const Dataset& data, const EvaluateOptions& options = {});

// Forward, backward and one update. Returns the loss, without waiting for the GPU.
Tensor train_step(const Gpt& model, Optimizer& optimizer, const Batch& batch);
// The same with one batch in memory at a time. The loss is the mean over all their counted targets,
// and with a group in the optimiser, over those of every rank.
Tensor train_step(const Gpt& model, Optimizer& optimizer, std::span<const Batch> batches,
                  const Reading& reading = {});

// A step depends only on the weights, the optimiser's state and its own number, so those three resume a run.
// With several ranks, each makes a Trainer of the same model, and they all make the same calls.
class Trainer {
 public:
  Trainer(Gpt model, Dataset training, Dataset held_out, const TrainOptions& options);

  // Starts the next step. Returns whether a report is due: after the first, the last, and as the options say.
  bool step();
  // Waits for the steps so far, and evaluates if that is due. Throws if a loss or a gradient was not finite.
  TrainReport report(const std::function<bool(const Evaluation&)>& on_evaluation = {});

  // To resume: the steps that were done, whose state the optimiser has been given.
  void skip_to(int steps_done) { first_step_ = (step_ = steps_done) + 1; }

  int steps_done() const { return step_; }
  bool finished() const { return step_ >= options_.steps; }
  bool evaluates() const;  // whether this step's report is due to have a held-out loss
  Optimizer& optimizer() { return optimizer_; }

 private:
  void run_step(const Batch& all);
  void require_finite() const;

  Gpt model_;
  Dataset training_, held_out_;
  TrainOptions options_;
  Optimizer optimizer_;
  int first_step_ = 1, step_ = 0;
  Ring ring_;
  int64_t first_window_, windows_;  // this rank's, of each batch
  Reading reading_;
  Batch batch_;  // [accumulate, windows, tokens] on the device, where a graph finds it
  std::shared_ptr<detail::Replay> replay_;
  Tensor loss_, loss_sum_;  // the sum stays not finite once a loss was
  // In seconds. The first step loads kernels and maps memory, so the rate leaves it out.
  double started_, resumed_ = 0, first_seconds_ = 0, step_seconds_ = 0;
};

// Trains `model` and returns the last report. If `on_report` returns false, training stops there.
TrainReport train(const Gpt& model, const Dataset& training, const Dataset& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report = {});

}  // namespace ft
