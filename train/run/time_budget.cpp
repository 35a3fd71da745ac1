#include "flashtape/train/run/time_budget.h"

#include <cmath>

#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/train/run/prepare.h"

namespace ft::detail {
namespace {

constexpr double kShareAimedAt = 0.985;  // of the time, so that a run rarely ends late
constexpr double kLaunchSecondsOfALayer = 1.5e-4;
constexpr double kBytesSavedPerSecond = 1e9;
constexpr double kGpuExitSeconds = 0.3;   // the driver takes this long to release the device
constexpr double kEvaluationCost = 0.35;  // of a row, as a share of training on it
constexpr double kMostOverhead = 0.02;    // the share of the time for evaluations before the last one
constexpr double kMostEvaluations = 10;
constexpr double kSecondsBetweenCheckpoints = 300;

// The fastest of a few products of a typical shape.
double measure_flops(Device device, DType dtype) {
  const int64_t rows = device == Device::cuda ? 32768 : 128 * thread_count(), in = 512, out = 2048;
  const random::ScopedState restore_on_exit;
  const Tensor x = random::normal({rows, in}, 1, dtype, device),
               weight = random::normal({out, in}, 1, dtype, device);
  double seconds = INFINITY;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const Stopwatch watch;
    linear(x, weight);
    synchronize(device);
    seconds = std::min(seconds, watch.seconds());
  }
  return 2.0 * static_cast<double>(rows * in * out) / seconds;
}

int whole_steps(double steps) { return static_cast<int>(std::clamp(steps, 1.0, 1e9)); }

}  // namespace

TimeBudget::TimeBudget(const Settings& settings, const Stopwatch& clock, const Group& group)
    : seconds_(60 * kShareAimedAt * settings.minutes.value_or(0)),
      clock_(clock),
      group_(group),
      compute_(settings.compute()) {}

// The narrower a model is, the more of its step goes to other work than products. The figures fit an H100 and
// two Zen 4 cores. They only rank the depths; the steps are counted from real ones.
double TimeBudget::affordable_tokens(const GptConfig& config, const TrainOptions& options) {
  if (!flops_per_second_) flops_per_second_ = group_.sum(measure_flops(compute_.device, compute_.dtype));
  const double width_of_half_speed = compute_.device == Device::cuda ? 400 : 80;
  const double efficiency = config.width / (config.width + width_of_half_speed);
  const double tokens = 1.0 * options.batch * config.context;
  const double flops =
      6 * tokens * (multiplied_weights(config) + 1.0 * config.layers * config.width * config.context);
  const double seconds = flops / (*flops_per_second_ * efficiency) + config.layers * kLaunchSecondsOfALayer;
  return tokens * std::max(0.0, seconds_left()) / seconds;
}

// With a learning rate of zero, a step does all of its work and changes no weight. The first steps load the
// kernels and record the CUDA graph, so they are not timed.
double TimeBudget::time_a_step(const Prepared& parts) const {
  TrainOptions options = parts.options;
  options.steps = INT32_MAX;
  options.optimizer.learning_rate = 0;
  options.schedule = schedule::constant;
  Trainer trial(parts.model, parts.training, parts.held_out, options);
  const auto step_and_wait = [&] {
    trial.step();
    synchronize(compute_.device);
  };
  for (int step = 0; step < (compute_.device == Device::cuda ? 2 : 1); ++step) step_and_wait();
  const Stopwatch watch;
  const double enough_seconds = std::min(1.0, seconds_ / 400);
  int steps = 1;
  for (step_and_wait(); agreed(watch.seconds()) < enough_seconds; ++steps) step_and_wait();
  return agreed(watch.seconds() / steps);
}

int TimeBudget::steps_that_fit(double step_seconds) const {
  return whole_steps(((seconds_left() - ending_seconds_) / step_seconds - last_evaluation_steps_) /
                     (1 + overhead_share_));
}

int TimeBudget::fit(const Prepared& parts, const Settings& asked, Settings& settings) {
  const TrainOptions& options = parts.options;
  const double step_seconds = time_a_step(parts);
  const auto held_out_rows = static_cast<double>(parts.held_out.size(options.context));
  const double steps_for_a_row = kEvaluationCost / options.batch / options.accumulate;
  // A checkpoint has the weights and up to twice as much of the optimiser's state. best/ has the weights
  // again.
  const double best_seconds =
      4.0 * static_cast<double>(parts.model->parameters().element_count()) / kBytesSavedPerSecond;
  const double checkpoint_seconds = 2.5 * best_seconds;
  const double evaluation_seconds =
      std::min(held_out_rows, 1.0 * kInterimBatches * options.batch) * steps_for_a_row * step_seconds +
      best_seconds;
  last_evaluation_steps_ = held_out_rows * steps_for_a_row;
  ending_seconds_ =
      checkpoint_seconds + best_seconds + (compute_.device == Device::cuda ? kGpuExitSeconds : 0);

  const double evaluations =
      std::min(kMostEvaluations, std::floor(kMostOverhead * seconds_ / evaluation_seconds));
  const int steps = steps_that_fit(step_seconds);
  // The interval is a little long, so that no evaluation comes just before the last one.
  const int eval_every =
      asked.eval_every.value_or(evaluations >= 1 ? whole_steps(steps / (evaluations + 0.8)) : 0);
  const int checkpoint_every = asked.checkpoint_every.value_or(
      whole_steps(std::max(kSecondsBetweenCheckpoints, checkpoint_seconds / kMostOverhead) / step_seconds));
  settings.eval_every = eval_every;
  settings.checkpoint_every = checkpoint_every;
  if (eval_every > 0) overhead_share_ += evaluation_seconds / step_seconds / eval_every;
  if (checkpoint_every > 0) overhead_share_ += checkpoint_seconds / step_seconds / checkpoint_every;
  return steps_that_fit(step_seconds);
}

int TimeBudget::corrected_steps(const TrainOptions& options, const TrainReport& report) const {
  const double tokens = 1.0 * options.batch * options.accumulate * std::max(1, options.context);
  const int steps = whole_steps(1.0 * report.step + steps_that_fit(agreed(tokens / report.tokens_per_s)));
  // No schedule of ours rises again after it has begun to fall, so the last step speaks for those before it.
  const ScheduleOptions corrected{options.optimizer.learning_rate, steps, options.warmup_steps,
                                  options.final_rate_fraction};
  const bool keeps_rates = options.schedule(report.step, corrected) == report.learning_rate;
  return keeps_rates && report.step > 1 ? steps : options.steps;
}

}  // namespace ft::detail
