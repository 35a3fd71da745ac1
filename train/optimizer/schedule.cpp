#include "flashtape/train/optimizer/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "flashtape/core/error.h"

namespace ft::schedule {
namespace {

// After the warm-up, `height` maps the progress, from 0 to 1, to 1 for the peak or 0 for the final rate.
template <class Height>
double shaped(int step, const ScheduleOptions& options, const Height& height) {
  if (options.warmup_steps > 0 && step <= options.warmup_steps)
    return options.peak * step / options.warmup_steps;
  const int falling_steps = options.steps - options.warmup_steps;
  const double progress =
      falling_steps > 0 ? std::min(1.0, static_cast<double>(step - options.warmup_steps) / falling_steps) : 1;
  return options.peak * std::lerp(options.final_fraction, 1.0, height(progress));
}

}  // namespace

double constant(int step, const ScheduleOptions& options) {
  return shaped(step, options, [](double) { return 1.0; });
}

double linear(int step, const ScheduleOptions& options) {
  return shaped(step, options, [](double progress) { return 1 - progress; });
}

double cosine(int step, const ScheduleOptions& options) {
  return shaped(step, options,
                [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; });
}

Schedule wsd(double decay_share) {
  require(0 < decay_share && decay_share <= 1, "wsd: the decay's share must be in (0, 1], got ", decay_share);
  return [decay_share](int step, const ScheduleOptions& options) {
    return shaped(step, options,
                  [&](double progress) { return std::min(1.0, (1 - progress) / decay_share); });
  };
}

Schedule named(std::string_view name) {
  if (name == "constant") return constant;
  if (name == "linear") return linear;
  if (name == "cosine") return cosine;
  require(name == "wsd", "unknown schedule '", name, "': expected cosine, linear, constant or wsd");
  return wsd();
}

}  // namespace ft::schedule
