#include "flashtape/train/run/time_budget.h"

#include <cmath>

namespace ft::detail {
namespace {

constexpr double kBytesSavedPerSecond = 1.3e9;
constexpr double kGpuExitSeconds = 0.2;     // the driver takes this long to release the device
constexpr double kEvaluationCost = 0.35;    // of a row, as a share of training on it
constexpr double kMostOverhead = 0.02;      // the share of the time for evaluations before the last one
constexpr double kLeastCorrection = 0.004;  // as a share of the steps
constexpr double kMostEvaluations = 10;
constexpr double kSecondsBetweenCheckpoints = 300;

int whole_steps(double steps) { return static_cast<int>(std::clamp(steps, 1.0, 1e9)); }

}  // namespace

// With a learning rate of zero, a step does all of its work and changes no weight. The first steps load the
// kernels and record the CUDA graph, so the fastest one counts.
double TimeBudget::time_a_step(const std::shared_ptr<const Model>& model, const Task& task) const {
  TrainOptions options = task.recipe;
  options.steps = INT32_MAX;
  options.optimizer.learning_rate = 0;
  options.schedule = schedule::constant;
  Trainer trial(model, task.training, task.held_out, options);
  const Stopwatch whole;
  double fastest = INFINITY;
  for (int step = 0; step < (device_ == Device::cuda ? 4 : 2) ||
                     deadline_.agreed(whole.seconds()) < std::min(1.0, deadline_.seconds() / 150);
       ++step) {
    const Stopwatch watch;
    trial.step();
    synchronize(device_);
    fastest = std::min(fastest, watch.seconds());
  }
  return deadline_.agreed(fastest);
}

int TimeBudget::steps_that_fit(double step_seconds) const {
  return whole_steps(((deadline_.seconds_left() - ending_seconds_) / step_seconds - last_evaluation_steps_) /
                     (1 + overhead_share_));
}

void TimeBudget::choose_intervals(const Model& model, const Task& task, double step_seconds,
                                  Settings& settings) {
  const TrainOptions& options = task.recipe;
  const auto held_out_rows = static_cast<double>(task.held_out.size(options.context));
  const double steps_for_a_row = kEvaluationCost / options.batch / options.accumulate;
  // A checkpoint has the weights and up to twice as much of the optimiser's state. best/ has the weights
  // again.
  const double best_seconds =
      4.0 * static_cast<double>(model.parameters().flat().master.numel()) / kBytesSavedPerSecond;
  const double checkpoint_seconds = (options.optimizer.muon ? 2.2 : 3) * best_seconds;
  const double evaluation_seconds =
      std::min(held_out_rows, 1.0 * kInterimBatches * options.batch) * steps_for_a_row * step_seconds +
      best_seconds;
  last_evaluation_steps_ = held_out_rows * steps_for_a_row;
  ending_seconds_ = checkpoint_seconds + best_seconds + (device_ == Device::cuda ? kGpuExitSeconds : 0);

  const double evaluations =
      std::min(kMostEvaluations, std::floor(kMostOverhead * deadline_.seconds() / evaluation_seconds));
  const int steps = steps_that_fit(step_seconds);
  // The interval is a little long, so that no evaluation comes just before the last one.
  const int eval_every =
      settings.eval_every.value_or(evaluations >= 1 ? whole_steps(steps / (evaluations + 0.8)) : 0);
  const int checkpoint_every = settings.checkpoint_every.value_or(
      whole_steps(std::max(kSecondsBetweenCheckpoints, checkpoint_seconds / kMostOverhead) / step_seconds));
  settings.eval_every = eval_every;
  settings.checkpoint_every = checkpoint_every;
  if (eval_every > 0) overhead_share_ += evaluation_seconds / step_seconds / eval_every;
  if (checkpoint_every > 0) overhead_share_ += checkpoint_seconds / step_seconds / checkpoint_every;
}

void TimeBudget::fit(const std::shared_ptr<const Model>& model, Resolved& run, int steps_done,
                     const Note& note) {
  Settings& settings = run.settings;
  TrainOptions& recipe = run.task.recipe;
  const bool chooses_evaluations = !settings.eval_every;
  corrected_at_.step = first_step_ = steps_done + 1;
  step_tokens_ = tokens_of_a_step(recipe, run.task.training);
  const double step_seconds = time_a_step(model, run.task);
  choose_intervals(*model, run.task, step_seconds, settings);

  const int fitting = steps_that_fit(step_seconds);
  const int most =
      whole_steps(run.most_epochs ? steps_of_epochs(run.task.training, recipe, *run.most_epochs) : INFINITY);
  const char* more = steps_done > 0 ? " more" : "";
  if (fitting == 1) {
    note(
        "Starting, evaluating and saving take all of --minutes, so the run has only one step; give it more "
        "time");
  } else if (most < fitting) {
    note(join(
        "Chose ", most, more, " steps, which end early: more than ", run.most_epochs.value_or(0),
        " passes would overfit this data. More data would use the time, and --epochs goes past the limit"));
    if (chooses_evaluations) settings.eval_every = most / 10 + 1;
  } else {
    note(join("Chose about ", fitting, more, " steps to end in ", deadline_.minutes,
              deadline_.minutes == 1 ? " minute" : " minutes"));
  }
  most_steps_ = steps_done + most;
  settings.minutes.reset();
  settings.steps = recipe.steps = steps_done + std::min(fitting, most);
  recipe.eval_every = settings.eval_every.value_or(0);
}

// The corrections come closer together toward the end, where less time is left to make up for a change of
// speed.
int TimeBudget::corrected_steps(const TrainOptions& options, const TrainReport& report) {
  const Progress now{report.step,
                     deadline_.agreed((report.step - first_step_) * step_tokens_ / report.tokens_per_s)};
  const double interval = now.seconds - corrected_at_.seconds,
               left = deadline_.seconds_left() - ending_seconds_;
  if (now.step <= std::max(options.warmup_steps, first_step_) ||
      interval < std::clamp(left / 3, deadline_.seconds() / 100, deadline_.seconds() / 12))
    return options.steps;
  const double recent = interval / (now.step - std::exchange(corrected_at_, now).step);
  step_seconds_ = step_seconds_ ? (*step_seconds_ + recent) / 2 : recent;
  // At least a third of the remaining steps stay, so that the learning rate still falls gradually.
  const double remaining = std::max(steps_that_fit(*step_seconds_), (options.steps - now.step) / 3);
  const int steps = whole_steps(now.step + remaining);
  return std::abs(steps - options.steps) > kLeastCorrection * options.steps ? std::min(steps, most_steps_)
                                                                            : options.steps;
}

}  // namespace ft::detail
