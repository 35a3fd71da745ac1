#include "flashtape/train/inspect/step.h"

namespace ft {
namespace {

// The largest n in [0, most] for which fits(n) was seen to hold, taking it that larger needs more.
template <class Fits>
int largest(int most, const Fits& fits) {
  int64_t low = 0, high = 1;
  for (; high <= most && fits(static_cast<int>(high)); high *= 2) low = high;
  for (high = std::min<int64_t>(high, int64_t{most} + 1); high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (fits(static_cast<int>(middle)) ? low : high) = middle;
  }
  return static_cast<int>(low);
}

}  // namespace

std::optional<StepMeasurement> plan_step(StepSetup setup, size_t budget) {
  setup.repeats = 0;
  setup.keep_gradients = false;
  setup.data.reset();
  const memory::DryRun dry_run;
  memory::set_limit(setup.device, budget);
  try {
    return measure_step(setup);
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
}

int max_batch(StepSetup setup, size_t budget) {
  const int context = setup.training.context > 0 ? setup.training.context : setup.model.context;
  return largest((1 << 28) / context / setup.training.accumulate, [&](int batch) {
    setup.training.batch = batch;
    return plan_step(setup, budget).has_value();
  });
}

int max_context(StepSetup setup, size_t budget) {
  const auto fits = [&](int context) {
    setup.model.context = setup.training.context = context;
    return plan_step(setup, budget).has_value();
  };
  const int most = std::min(1 << 24, (1 << 28) / setup.training.batch / setup.training.accumulate);
  return fits(64) ? 64 * largest(most / 64, [&](int steps) { return fits(64 * steps); }) : largest(63, fits);
}

std::string flags_that_fit(const StepSetup& setup, size_t budget) {
  std::string lines;
  const auto offer = [&](const auto&... flags) { lines += detail::join("\n  ", flags...); };
  StepSetup other = setup;
  other.model.attention = Backend::fused;
  if (setup.model.attention == Backend::unfused && plan_step(other, budget)) offer("--attention fused");
  other = setup;
  for (const Recompute mode : {Recompute::qkv, Recompute::block}) {
    other.model.recompute = mode;
    if (mode <= setup.model.recompute || !plan_step(other, budget)) continue;
    offer("--recompute ", name_of(mode));
    break;
  }
  // The largest batch that keeps the windows of a step.
  other = setup;
  const int windows = setup.training.batch * setup.training.accumulate;
  for (int batch = std::min(max_batch(setup, budget), setup.training.batch - 1); batch > 0; --batch) {
    other.training.batch = batch;
    other.training.accumulate = std::min(2, windows / batch);  // later ones need what the second does
    if (windows % batch != 0 || !plan_step(other, budget)) continue;
    offer("--batch ", batch, " --accumulate ", windows / batch);
    break;
  }
  if (const int context = max_context(setup, budget); context >= 16 && context < setup.model.context)
    offer("--context ", context);
  return lines.empty() ? "No one flag makes it fit: use a smaller model, or see what `flashtape plan` finds"
                       : "Any one of these would fit:" + lines;
}

}  // namespace ft
