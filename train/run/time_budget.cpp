#include "flashtape/train/run/time_budget.h"

#include <cmath>

#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/train/run/prepare.h"

namespace ft::detail {
namespace {

constexpr double kShareAimedAt = 0.985;  // of the time, so that a run rarely ends late
constexpr double kLaunchSecondsOfALayer = 1.5e-4;
constexpr double kBytesSavedPerSecond = 1e9;
constexpr double kGpuExitSeconds = 0.3;     // the driver takes this long to release the device
constexpr double kEvaluationCost = 0.35;    // of a row, as a share of training on it
constexpr double kMostOverhead = 0.02;      // the share of the time for evaluations before the last one
constexpr double kLeastCorrection = 0.004;  // as a share of the steps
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
// kernels and record the CUDA graph, so the fastest one counts.
double TimeBudget::time_a_step(const Prepared& parts) const {
  TrainOptions options = parts.options;
  options.steps = INT32_MAX;
  options.optimizer.learning_rate = 0;
  options.schedule = schedule::constant;
  Trainer trial(parts.model, parts.training, parts.held_out, options);
  const Stopwatch whole;
  double fastest = INFINITY;
  for (int step = 0; step < (compute_.device == Device::cuda ? 4 : 2) ||
                     agreed(whole.seconds()) < std::min(1.0, seconds_ / 150);
       ++step) {
    const Stopwatch watch;
    trial.step();
    synchronize(compute_.device);
    fastest = std::min(fastest, watch.seconds());
  }
  return agreed(fastest);
}

int TimeBudget::steps_that_fit(double step_seconds) const {
  return whole_steps(((seconds_left() - ending_seconds_) / step_seconds - last_evaluation_steps_) /
                     (1 + overhead_share_));
}

int TimeBudget::fit(const Prepared& parts, const Settings& asked, Settings& settings, int steps_done) {
  corrected_at_.step = first_step_ = steps_done + 1;
  const TrainOptions& options = parts.options;
  const double step_seconds = time_a_step(parts);
  step_tokens_ = tokens_of_a_step(options, parts.training);
  const auto held_out_rows = static_cast<double>(parts.held_out.size(options.context));
  const double steps_for_a_row = kEvaluationCost / options.batch / options.accumulate;
  // A checkpoint has the weights and up to twice as much of the optimiser's state. best/ has the weights
  // again.
  const double best_seconds =
      4.0 * static_cast<double>(parts.model->parameters().flat().master.numel()) / kBytesSavedPerSecond;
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

// The corrections come closer together toward the end, where less time is left to make up for a change of
// speed.
int TimeBudget::corrected_steps(const TrainOptions& options, const TrainReport& report) {
  const Progress now{report.step, agreed((report.step - first_step_) * step_tokens_ / report.tokens_per_s)};
  const double interval = now.seconds - corrected_at_.seconds, left = seconds_left() - ending_seconds_;
  if (now.step <= std::max(options.warmup_steps, first_step_) ||
      interval < std::clamp(left / 3, seconds_ / 100, seconds_ / 12))
    return options.steps;
  const double recent = interval / (now.step - std::exchange(corrected_at_, now).step);
  step_seconds_ = step_seconds_ ? (*step_seconds_ + recent) / 2 : recent;
  // At least a third of the remaining steps stay, so that the learning rate still falls gradually.
  const double remaining = std::max(steps_that_fit(*step_seconds_), (options.steps - now.step) / 3);
  const int steps = whole_steps(now.step + remaining);
  return std::abs(steps - options.steps) > kLeastCorrection * options.steps ? steps : options.steps;
}

}  // namespace ft::detail
