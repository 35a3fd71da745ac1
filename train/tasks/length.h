// A run's length in its three measures: steps, epochs and minutes.
#pragma once

#include "flashtape/train/stopwatch.h"
#include "flashtape/train/trainer.h"

namespace ft::detail {

// The steps that pass over the data this many times.
double steps_of_epochs(const BatchSource& data, const TrainOptions& options, double epochs);

// The end of a run with `minutes`. Every rank makes the same calls, and gets rank 0's answers.
struct Deadline {
  static constexpr double kShareAimedAt = 0.985;  // of the time, so that a run rarely ends late

  double seconds() const { return 60 * kShareAimedAt * minutes; }
  double seconds_left() const { return agreed(seconds() - clock.seconds()); }
  double agreed(double own) const { return group.sum(group.rank() == 0 ? own : 0); }

  double minutes;
  Stopwatch clock;
  Group group;
};

}  // namespace ft::detail
