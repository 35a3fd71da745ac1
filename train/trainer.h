#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/parallel/ring.h"
#include "flashtape/train/evaluate.h"
#include "flashtape/train/optimizer/schedule.h"
#include "flashtape/train/train_step.h"

namespace ft {
namespace detail {
class Replay;
class StepInputs;
constexpr int kInterimBatches = 100;  // the most that an evaluation before the last step takes
}  // namespace detail

struct TrainOptions {
  int steps = 2000;
  int batch = 12;
  int accumulate = 1;            // batches to a step
  int context = 0;               // tokens in a row; 0 is a language model's context
  OptimizerOptions optimizer{};  // its learning rate is the peak of the schedule
  int warmup_steps = 100;
  double final_rate_fraction = 0.1;
  int eval_every = 250;                     // 0: only after the last step
  int log_every = 10;                       // a report waits for the GPU, so not every step makes one
  uint64_t seed = 0;                        // of the batches and of dropout
  std::optional<int32_t> document_start{};  // the token that keeps packed documents apart: see Pass
  // On the GPU, replays the step as a CUDA graph, with the same results. Packed documents, which change the
  // kernels' sizes, several ranks and an Observer turn it off.
  bool graph = true;
  // With several ranks in optimizer.group, `batch` is that of them all. This many share each sequence.
  int ring = 1;
  Schedule schedule = schedule::cosine;
  // For each Pass. If they are unset, the model chooses.
  std::optional<Backend> attention{};
  std::optional<Recompute> recompute{};
  std::vector<int> token_bytes{};  // as in EvaluateOptions
  // What Trainer::set_steps has done, as pairs of a step and the run's length until then. After that step,
  // the rest of the schedule is stretched or squeezed over the steps that remain.
  std::vector<int> stretches{};
  // Steps, but not evaluations, multiply in FP8: in the head, and in linear layers of at least that width.
  bool fp8 = false;
  int fp8_width = Fp8Products::kGainfulWidth;

  // The recipe of "tiny", "small" or "gpt2".
  static TrainOptions preset(std::string_view name);

  // What the schedule gives, for steps from 1.
  double learning_rate(int step) const;
};

struct TrainReport {
  int step = 0;
  double train_loss = 0;  // of this step's batch
  // On steps that evaluate. It covers all held-out data after the last step, and before that at most
  // 100 batches spread evenly over it.
  std::optional<double> val_loss{};
  double learning_rate = 0;
  double gradient_norm = 0;
  double tokens_per_s = 0;  // without evaluation or padding; with a context of 0, a row counts as one
  double seconds_left = 0;
  size_t peak_bytes = 0;
  std::optional<double> val_bits_per_byte{};  // beside the held-out loss, if the options have token_bytes
  int steps = 0;                              // of the whole run, as it stands
};

namespace detail {
// As a report's rate counts them.
double tokens_of_a_step(const TrainOptions& options, const BatchSource& data);
// A sentence on Trainer::fp8_weights, in which the same weight of many blocks is named once.
std::string describe_fp8(const std::vector<std::string>& weights);
}  // namespace detail

// A step depends only on the weights, the optimiser's state and its own number, so those three resume a run.
// With several ranks, each makes a Trainer of the same model, and they all make the same calls.
class Trainer {
 public:
  Trainer(std::shared_ptr<const Model> model, BatchSource training, BatchSource held_out,
          const TrainOptions& options);
  Trainer(Gpt model, BatchSource training, BatchSource held_out, const TrainOptions& options);

  // Starts the next step. Returns whether a report is due: after the first, the last, and as the options say.
  // If it runs out of memory, the step does not count and can be tried again.
  bool step();
  // Waits for the steps so far, and evaluates if that is due. Throws if a loss or a gradient was not finite.
  TrainReport report(const std::function<bool(const Evaluation&)>& on_evaluation = {});

  // To resume: the steps that were done, whose state the optimiser has been given.
  void skip_to(int steps_done) { first_step_ = (step_ = steps_done) + 1; }

  // Moves the last step. The learning rates so far stay as they were, and some steps must remain.
  void set_steps(int steps);

  const TrainOptions& options() const { return options_; }
  int steps_done() const { return step_; }
  bool finished() const { return step_ >= options_.steps; }
  bool evaluates() const;  // whether this step's report is due to have a held-out loss
  Optimizer& optimizer() { return optimizer_; }
  // Whether the last step was the replay of a CUDA graph.
  bool replayed() const { return replayed_; }
  // After a step, the names of the weights whose products were in FP8.
  const std::vector<std::string>& fp8_weights() const { return fp8_weights_; }
  // The mean loss over at most this many batches of the data, as a report finds it.
  Evaluation evaluate_on(const BatchSource& data, std::optional<int> batches,
                         const std::function<bool(const Evaluation&)>& on_progress = {}) const;

 private:
  void run_step(int step);
  void require_finite() const;

  std::shared_ptr<const Model> model_;
  BatchSource training_, held_out_;
  TrainOptions options_;
  Optimizer optimizer_;
  int first_step_ = 1, step_ = 0;
  std::shared_ptr<detail::StepInputs> inputs_;
  std::shared_ptr<detail::Replay> replay_;
  bool replayed_ = false;
  std::vector<std::string> fp8_weights_;
  Tensor loss_, loss_sum_;  // the sum stays not finite once a loss was
  // In seconds. The first step loads kernels and maps memory, so the rate leaves it out.
  double started_, resumed_ = 0, first_seconds_ = 0, step_seconds_ = 0;
};

// Trains `model` and returns the last report. If `on_report` returns false, training stops there.
TrainReport train(const Model& model, const BatchSource& training, const BatchSource& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report = {});

}  // namespace ft
