// Learning rates as functions of the step, which counts from 1. Each rises in a line through the warm-up.
#pragma once

#include <functional>
#include <string_view>

namespace ft {

struct ScheduleOptions {
  double peak = 1e-3;
  int steps = 2000;
  int warmup_steps = 100;
  double final_fraction = 0.1;  // of the peak, at the last step
};

using Schedule = std::function<double(int step, const ScheduleOptions& options)>;

namespace schedule {

double constant(int step, const ScheduleOptions& options);
double linear(int step, const ScheduleOptions& options);
double cosine(int step, const ScheduleOptions& options);
// Warm-up, stable, decay: it stays at the peak, and falls in a line over this share of the steps after the
// warm-up.
Schedule wsd(double decay_share = 0.2);
// One of those four.
Schedule named(std::string_view name);

}  // namespace schedule
}  // namespace ft
