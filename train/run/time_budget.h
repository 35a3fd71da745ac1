// What `--minutes` does: it times a few steps to count how many fit, and corrects that count as the run goes.
// Every rank makes the same calls, and gets rank 0's answers.
#pragma once

#include "flashtape/train/tasks/data_settings.h"
#include "flashtape/train/tasks/length.h"
#include "flashtape/train/tasks/resolve.h"

namespace ft::detail {

class TimeBudget {
 public:
  TimeBudget(const Deadline& deadline, Device device) : deadline_(deadline), device_(device) {}

  // Replaces the minutes by the steps that fit after those that are done. Unless the settings say how often
  // to evaluate and to save, it chooses that too. It leaves the model's weights as they are.
  void fit(const std::shared_ptr<const Model>& model, Resolved& run, int steps_done, const Note& note);
  // The steps that fit by the recent speed. Most calls leave the count as it is.
  int corrected_steps(const TrainOptions& options, const TrainReport& report);

 private:
  struct Progress {
    int step = 0;
    double seconds = 0;  // of steps alone
  };

  double time_a_step(const std::shared_ptr<const Model>& model, const Task& task) const;
  void choose_intervals(const Model& model, const Task& task, double step_seconds, Settings& settings);
  int steps_that_fit(double step_seconds) const;

  Deadline deadline_;
  Device device_;
  int most_steps_ = INT32_MAX;
  // What the run does besides its steps. Evaluations are counted in steps that take as long.
  double last_evaluation_steps_ = 0, ending_seconds_ = 0, overhead_share_ = 0;
  double step_tokens_ = 0;
  int first_step_ = 1;  // which is not timed
  Progress corrected_at_;
  std::optional<double> step_seconds_;  // a moving average
};

}  // namespace ft::detail
