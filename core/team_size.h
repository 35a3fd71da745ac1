#pragma once

#include <algorithm>
#include <cmath>

namespace ft::detail {

// Decides how many threads run a parallel loop. A loop ends when its slowest thread does, so one thread that
// shares its core with another program makes all of them wait. We therefore drop threads when they wait for
// cores, and try the full team again after a pause, which grows for as long as the cores stay busy.
class TeamSize {
 public:
  static constexpr double kPeriod = 0.025;  // seconds between updates: a few of the scheduler's time slices

  int of(int threads) const { return std::max(1, threads - dropped_); }

  // The team has run for `seconds`, in which its threads together spent `waited` seconds waiting for a core.
  void update(double seconds, double waited) {
    // A thread that shares its core with one other waits for half of the time.
    const auto shared_cores = static_cast<int>(std::lround(2 * waited / seconds));
    if (dropped_ > 0) {  // pausing
      until_retry_ -= seconds;
      dropped_ = until_retry_ > 0 ? dropped_ + shared_cores : 0;
    } else if (shared_cores > 0) {  // the full team had to wait
      dropped_ = shared_cores;
      until_retry_ = pause_ = std::clamp(8 * pause_, kPeriod, kLongestPause);
    } else {
      pause_ = 0;
    }
  }

 private:
  static constexpr double kLongestPause = 3;

  int dropped_ = 0;
  double pause_ = 0, until_retry_ = 0;
};

}  // namespace ft::detail
