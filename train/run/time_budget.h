// What `--minutes` does: it estimates which depth suits the time, times a few steps to count how many fit,
// and corrects that count as the run goes. Every rank makes the same calls, and gets rank 0's answers.
#pragma once

#include "flashtape/train/run/settings.h"
#include "flashtape/train/stopwatch.h"

namespace ft::detail {

struct Prepared;

class TimeBudget {
 public:
  // The time counts from when `clock` started.
  TimeBudget(const Settings& settings, const Stopwatch& clock, const Group& group);

  // Roughly how many tokens a model of this config could train on in the time that is left.
  double affordable_tokens(const GptConfig& config, const TrainOptions& options);

  // Returns the steps that fit after those that are done. Unless `asked` says how often to evaluate and to
  // save, this chooses that too, in `settings`. It leaves the model's weights as they are.
  int fit(const Prepared& parts, const Settings& asked, Settings& settings, int steps_done);
  // The steps that fit by the recent speed. Most calls leave the count as it is.
  int corrected_steps(const TrainOptions& options, const TrainReport& report);

  double seconds_left() const { return agreed(seconds_ - clock_.seconds()); }

 private:
  struct Progress {
    int step = 0;
    double seconds = 0;  // of steps alone
  };

  double agreed(double own) const { return group_.sum(group_.rank() == 0 ? own : 0); }
  double time_a_step(const Prepared& parts) const;
  int steps_that_fit(double step_seconds) const;

  double seconds_;
  Stopwatch clock_;
  Group group_;
  Settings::Compute compute_;
  std::optional<double> flops_per_second_;  // of a matrix product
  // What the run does besides its steps. Evaluations are counted in steps that take as long.
  double last_evaluation_steps_ = 0, ending_seconds_ = 0, overhead_share_ = 0;
  double step_tokens_ = 0;
  int first_step_ = 1;  // which is not timed
  Progress corrected_at_;
  std::optional<double> step_seconds_;  // a moving average
};

}  // namespace ft::detail
