// The training loop, in memory: train() runs it to the end, and Trainer runs it one step at a time. For
// checkpoints and metrics in a folder, use Run.
#pragma once

#include <functional>
#include <optional>

#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/parallel/ring.h"
#include "flashtape/train/evaluate.h"
#include "flashtape/train/optimizer/schedule.h"
#include "flashtape/train/train_step.h"

namespace ft {
namespace detail {
class Curriculum;
class Replay;
class StepInputs;
constexpr int kInterimBatches = 100;  // the most batches in an evaluation before the last step
}  // namespace detail

// The hyperparameters of a run, which we also call its recipe.
struct TrainOptions {
  int steps = 2000;              // optimiser steps in the whole run
  int batch = 12;                // the batch size, over all ranks together
  int accumulate = 1;            // gradient accumulation: batches per optimiser step
  int context = 0;               // the sequence length; 0 means a language model's own context
  OptimizerOptions optimizer{};  // its learning rate is the peak of the schedule
  int warmup_steps = 100;
  double final_rate_fraction = 0.1;  // the last step's learning rate, as a fraction of the peak
  int eval_every = 250;              // steps between evaluations; 0 evaluates only after the last step
  int log_every = 10;                // steps between reports, each of which waits for the GPU
  uint64_t seed = 0;                 // seeds the batches and dropout
  // On the GPU, replays the step as a CUDA graph, with the same results. It is not used with several ranks,
  // under an Observer, or for unfused attention on packed rows, whose kernels differ from step to step.
  bool graph = true;
  // How many of the ranks in optimizer.group share each sequence, by ring attention.
  int ring = 1;
  Schedule schedule = schedule::cosine;
  // These two are given to each Pass. If they are unset, the model chooses.
  std::optional<Backend> attention{};
  std::optional<Recompute> recompute{};
  std::vector<int> token_bytes{};  // as in EvaluateOptions
  // The changes of length that Trainer::set_steps has made, as pairs of a step and the total number of steps
  // that applied until then. After that step, the rest of the schedule is rescaled to the steps that remain.
  // If a pair's two numbers are equal, the run had ended there and was then continued: its rate moves
  // gradually from where it was to the schedule of the new length.
  std::vector<int> stretches{};
  // Uses FP8 products in the head, and in linear layers whose sizes are at least fp8_width. Evaluation does
  // not use FP8.
  bool fp8 = false;
  int fp8_width = Fp8Products::kGainfulWidth;
  std::optional<double> dropout{};  // as Pass::all_dropout
  // These two make the first part of a language model's run cheaper, and each is that part's share of the
  // run. In `short_context`, rows of plain text are cut into quarters, and after half of that part into
  // halves.
  double short_context = 0;
  // In `sampled_softmax`, a step scores only a ClassSample, if that is much smaller than the vocabulary.
  double sampled_softmax = 0;
  // After the last step, the weights move this share of the way to their recent average.
  double average = 0;

  // Returns the scheduled learning rate of a step. Steps count from 1.
  double learning_rate(int step) const;
  // Returns the share of the run that is done when a step ends. A change of length keeps it for earlier
  // steps.
  double progress(int step) const;
};

struct TrainReport {
  int step = 0;
  double train_loss = 0;  // the loss of this step's batches
  // The validation loss, on steps that evaluate. After the last step it covers all of the validation data,
  // and before that at most 100 batches, spread evenly over the data.
  std::optional<double> val_loss{};
  double learning_rate = 0;
  double gradient_norm = 0;
  double tokens_per_s = 0;  // excludes evaluation time and padding; a row counts as 1 if the context is 0
  double seconds_left = 0;
  size_t peak_bytes = 0;
  std::optional<double> val_bits_per_byte{};  // set with val_loss, if the options have token_bytes
  int steps = 0;                              // the run's total, which set_steps can change
  // What the loss gave Pass::metric in this step. A step that evaluates also has those of that, as val_NAME.
  std::map<std::string, double> metrics{};

  void set_validation(const Evaluation& result);
};

namespace detail {
// The number of tokens in a step, as TrainReport::tokens_per_s counts them.
double tokens_of_a_step(const TrainOptions& options, const BatchSource& data);
}  // namespace detail

// Trains a model one step at a time. A step depends only on the weights, the optimiser's state and the step's
// number, so those three are enough to resume a run. With several ranks, each makes a Trainer of the same
// model, and they all make the same calls.
class Trainer {
 public:
  Trainer(std::shared_ptr<const Model> model, BatchSource training, BatchSource held_out,
          const TrainOptions& options);

  // Runs the next step, which on the GPU may only be queued. Returns whether a report is due: after the first
  // and last steps, and as log_every and eval_every say. If it throws OutOfMemory, the step does not count
  // and can be tried again.
  bool step();
  // Waits for the steps so far, and evaluates if that is due. Throws if a loss or a gradient was not finite.
  TrainReport report(const std::function<bool(const Evaluation&)>& on_evaluation = {});

  // Resumes after `steps_done` steps. Restore the weights and the optimiser's state yourself.
  void skip_to(int steps_done) { first_step_ = (step_ = steps_done) + 1; }

  // Changes the total number of steps, and rescales the rest of the schedule. Earlier learning rates are
  // unchanged. Throws if the run has finished, or if `steps` leaves no step to do.
  void set_steps(int steps);

  const TrainOptions& options() const { return options_; }
  int steps_done() const { return step_; }
  bool finished() const { return step_ >= options_.steps; }
  bool evaluates() const;  // whether report() would evaluate at this step
  Optimizer& optimizer() { return optimizer_; }
  // Whether the steps run as a CUDA graph, as of the last one.
  bool replayed() const { return replayed_; }
  // After a step, the names of the weights that were multiplied in FP8.
  const std::vector<std::string>& fp8_weights() const { return fp8_weights_; }
  // Evaluates on `data` with the options that report() uses. `batches` limits the number of batches.
  Evaluation evaluate_on(const BatchSource& data, std::optional<int> batches,
                         const std::function<bool(const Evaluation&)>& on_progress = {}) const;

 private:
  void run_step(int step);
  void average_weights(int step);
  void require_finite() const;

  std::shared_ptr<const Model> model_;
  BatchSource training_, held_out_;
  TrainOptions options_;
  Optimizer optimizer_;
  int first_step_ = 1, step_ = 0;
  std::shared_ptr<detail::Curriculum> curriculum_;
  std::shared_ptr<detail::StepInputs> inputs_;
  std::shared_ptr<detail::Replay> replay_;
  bool replayed_ = false;
  std::vector<std::string> fp8_weights_;
  Tensor loss_, loss_sum_;  // once a loss is not finite, the sum stays so
  std::map<std::string, Tensor> metrics_;
  // Times in seconds. The first step loads kernels and maps memory, so tokens_per_s leaves it out.
  double started_, resumed_ = 0, first_seconds_ = 0, step_seconds_ = 0;
};

// Trains `model` and returns the last report. If `on_report` returns false, training stops there.
TrainReport train(const Model& model, const BatchSource& training, const BatchSource& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report = {});

}  // namespace ft
