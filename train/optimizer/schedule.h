// Learning-rate schedules, as functions of the step, which counts from 1. Each begins with a linear warm-up.
#pragma once

#include <functional>
#include <string_view>

namespace ft {

struct ScheduleOptions {
  double peak = 1e-3;
  int steps = 2000;
  int warmup_steps = 100;
  double final_fraction = 0.1;  // the last step's learning rate, as a fraction of the peak
};

using Schedule = std::function<double(int step, const ScheduleOptions& options)>;

namespace schedule {

double constant(int step, const ScheduleOptions& options);
double linear(int step, const ScheduleOptions& options);
double cosine(int step, const ScheduleOptions& options);
// Warm-up, stable, decay: stays at the peak, and then decays linearly. `decay_share` is the fraction of the
// steps after the warm-up that the decay lasts.
Schedule wsd(double decay_share = 0.2);
// Returns "constant", "linear", "cosine" or "wsd" by name, and throws for any other name.
Schedule named(std::string_view name);

}  // namespace schedule
}  // namespace ft
