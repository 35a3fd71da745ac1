#include "flashtape/core/kernel.h"
#include "flashtape/train/inspect/planned_rows.h"
#include "flashtape/train/layout.h"

namespace ft {
namespace {

using detail::RowLayout;

// A dry run takes time in proportion to the tokens of a step, and no device holds a step that is near this
// size.
constexpr int kMostTokens = 1 << 28;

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

bool is_too_large_to_plan(const StepSetup& setup) {
  return static_cast<double>(setup.training.batch) * setup.training.accumulate * setup.context() >
         kMostTokens;
}

int ring_of(const StepSetup& setup) { return setup.ranks > 1 ? setup.training.ring : 1; }

// The number of parts into which the ranks divide a batch.
int batch_parts(const StepSetup& setup) { return std::max(1, setup.ranks / setup.tensor / ring_of(setup)); }

int64_t own_rows(const StepSetup& setup) {
  return detail::ceil_div(setup.training.batch, batch_parts(setup));
}

StepSetup with_rows(StepSetup setup, const BatchSource& rows) {
  Task task = setup.chosen_task();
  task.training = rows;
  setup.set_context(setup.context());
  setup.task = task;
  return setup;
}

// Throws OutOfMemory where a step would.
size_t dry_peak(const StepSetup& setup, size_t budget, int classes = 1) {
  size_t peak = 0;
  for (const BatchSource& rows : detail::heaviest_rows(setup, classes)) {
    // Later batches need what the second does, besides their inputs. But a wrapper may prepare all at once.
    StepSetup shortened = with_rows(setup, rows);
    if (!setup.chosen_task().objective.wrap)
      shortened.training.accumulate = std::min(2, setup.training.accumulate);
    const int64_t later_rows = (setup.training.accumulate - shortened.training.accumulate) * own_rows(setup);
    const RowLayout layout(setup.chosen_task().training, setup.context());

    const memory::DryRun dry_run;
    memory::set_limit(setup.device, budget);
    Trainer trainer = detail::make_trainer(shortened);
    const NamedTensors later_inputs = layout({later_rows, setup.context()}).to(setup.device);
    trainer.step();
    peak = std::max(peak, memory::usage(setup.device).peak);
  }
  return peak;
}

bool step_fits(const StepSetup& setup, size_t budget, int classes = 1) try {
  return !is_too_large_to_plan(setup) && dry_peak(setup, budget, classes) <= budget;
} catch (const OutOfMemory&) {
  return false;
}

// For a search, whose many sizes would each take long to draw.
bool any_rows_fit(const StepSetup& setup, size_t budget) { return step_fits(setup, budget, /*classes=*/0); }

// The least recomputation, from the setup's on, with which this attention fits.
std::optional<Recompute> least_recompute(StepSetup setup, Backend attention, size_t budget) {
  setup.set_attention(attention);
  for (const Recompute mode : {Recompute::none, Recompute::qkv, Recompute::block}) {
    if (mode < setup.recompute()) continue;
    setup.set_recompute(mode);
    if (step_fits(setup, budget)) return mode;
  }
  return std::nullopt;
}

// The largest smaller batch that divides a step's rows and fits, or 0.
int smaller_batch(StepSetup setup, int rows, size_t budget) {
  for (int batch = std::min(max_batch(setup, budget), setup.training.batch - 1); batch > 0; --batch) {
    setup.training.batch = batch;
    setup.training.accumulate = rows / batch;
    if (rows % batch == 0 && step_fits(setup, budget)) return batch;
  }
  return 0;
}

}  // namespace

std::optional<StepMeasurement> plan_step(const StepSetup& setup, size_t budget) try {
  if (is_too_large_to_plan(setup)) return std::nullopt;
  StepSetup first_step = setup;
  first_step.training.steps = 1;
  first_step = with_rows(first_step, detail::heaviest_rows(first_step).back());
  first_step.repeats = 0;
  first_step.keep_gradients = false;
  const memory::DryRun dry_run;
  memory::set_limit(setup.device, budget);
  return measure_step(first_step);
} catch (const OutOfMemory&) {
  return std::nullopt;
}

std::optional<size_t> plan_peak(const StepSetup& setup, size_t budget) try {
  if (is_too_large_to_plan(setup)) return std::nullopt;
  // A product with fewer rows can have a larger workspace, which shows only in a small step.
  constexpr size_t kSmallStep = 64 << 20;
  const size_t peak = dry_peak(setup, budget);
  return peak < kSmallStep && setup.device == Device::cpu ? dry_peak(setup, budget, /*classes=*/64) : peak;
} catch (const OutOfMemory&) {
  return std::nullopt;
}

void require_room_for_step(const StepSetup& setup) {
  if (is_too_large_to_plan(setup)) return;
  const size_t limit = memory::limit(setup.device);
  try {
    dry_peak(setup, limit);
  } catch (const OutOfMemory& error) {
    const std::optional<size_t> whole = plan_peak(setup);
    throw OutOfMemory(detail::join(error.what(),
                                   whole ? "\nThe whole step needs " + memory::format_bytes(*whole) : "",
                                   "\n", flags_that_fit(setup, limit)));
  } catch (const Error&) {  // The real step will say what else is wrong.
  }
}

int max_batch(StepSetup setup, size_t budget) {
  const StepSetup given = setup;
  const int parts = batch_parts(setup);
  int64_t most = kMostTokens / setup.context() / setup.training.accumulate;
  // A wrapper may lay each row out on the host, which takes long for more rows than the data even has.
  if (const Task task = setup.chosen_task(); task.objective.wrap)
    most = std::min(most, std::max<int64_t>(task.training.facts().count, setup.training.batch));
  const int batch = parts * largest(static_cast<int>(most / parts), [&](int rows) {
                      setup.training.batch = parts * rows;
                      return any_rows_fit(setup, budget);
                    });
  return batch < given.training.batch && step_fits(given, budget) ? given.training.batch : batch;
}

void StepSetup::require_context(int other) const {
  const BatchSource source = chosen_task().training;
  if (other == context()) return;
  if (!source.facts().is_text) source.draw({1, other});
  require(RowLayout(source, other).items != RowLayout(source, context()).items,
          "its batches do not change with the context");
  StepSetup changed = *this;
  changed.set_context(other);
  with_planned_tape(changed, [](const Tape&) {});
}

bool StepSetup::can_take_context(int other) const try {
  require_context(other);
  return true;
} catch (const Error&) {
  return false;
}

void with_planned_tape(const StepSetup& setup, const std::function<void(const Tape&)>& use) {
  const Task task = setup.chosen_task();
  const RowLayout layout(task.training, setup.context());
  const memory::DryRun dry_run;
  const std::shared_ptr<Model> model = setup.make_model();
  detail::context_for(*model, setup.context());  // checks the context
  model->split_over(detail::tensor_ranks_of(Group::planned(setup.ranks), setup.tensor));
  const std::shared_ptr<const Model> trained = task.with_objective(model);
  const NamedTensors batch =
      detail::batch_for(*trained, layout({own_rows(setup), setup.context()}), /*step=*/1);
  const Pass pass{.training = true,
                  .attention = setup.attention(),
                  .recompute = setup.recompute(),
                  .all_dropout = setup.training.dropout};
  const Tape tape;
  trained->loss(batch, detail::pass_for_batch(pass, *model, batch));
  use(tape);
}

int max_context(StepSetup setup, size_t budget) {
  const StepSetup given = setup;
  const bool any_length = detail::has_rows_of_any_length(setup.chosen_task().training);
  const auto fits = [&](int context) {
    setup.set_context(context);
    try {
      return (any_length || given.can_take_context(context)) && any_rows_fit(setup, budget);
    } catch (const Error&) {  // The model does not take this context.
      return false;
    }
  };
  const int most = std::min(1 << 24, kMostTokens / setup.training.batch / setup.training.accumulate);
  const int unit = any_length ? 64 * ring_of(setup) : setup.context();
  const int multiples = largest(most / unit, [&](int multiple) { return fits(unit * multiple); });
  const int context =
      multiples == 0 && any_length && ring_of(setup) == 1 ? largest(unit - 1, fits) : unit * multiples;
  return context < given.context() && step_fits(given, budget) ? given.context() : context;
}

std::string flags_that_fit(const StepSetup& setup, size_t budget) {
  std::string lines;
  const auto offer = [&](const auto&... flags) { lines += detail::join("\n  ", flags...); };
  const Recompute given = setup.recompute();
  if (setup.attention() == Backend::unfused) {
    if (const auto mode = least_recompute(setup, Backend::fused, budget))
      offer("--attention fused", mode == given ? "" : detail::join(" --recompute ", name_of(*mode)));
  }
  if (const auto mode = least_recompute(setup, setup.attention(), budget); mode && mode != given)
    offer("--recompute ", name_of(*mode));
  const int rows = setup.training.batch * setup.training.accumulate;
  if (const int batch = smaller_batch(setup, rows, budget); batch > 0)
    offer("--batch ", batch, " --accumulate ", rows / batch);
  if (const int context = max_context(setup, budget); context >= 16 && context < setup.context())
    offer("--context ", context);
  return lines.empty() ? "No one flag makes it fit: use a smaller model, or see what `flashtape plan` finds"
                       : "Any one of these would fit:" + lines;
}

}  // namespace ft
