#include "flashtape/core/kernel.h"
#include "flashtape/train/inspect/step.h"
#include "flashtape/train/layout.h"

namespace ft {
namespace {

// A dry run takes time in proportion to the tokens of a step, and no device holds a step that is near this
// size.
constexpr int kMostTokens = 1 << 28;

// What one row of a task's batches looks like. It comes from a real draw, since in a dry run a source's own
// code would compute with values that mean nothing.
struct RowLayout {
  struct Item {
    std::string name;
    Shape shape;
    DType dtype;

    bool operator==(const Item&) const = default;
  };

  RowLayout(const BatchSource& source, int context) {
    if (source.text()) {  // A plan may be for a context that is longer than the text.
      items = {{"inputs", {1, context}, DType::i32}, {"targets", {1, context}, DType::i32}};
      return;
    }
    for (const auto& [name, tensor] : source.draw({1, context}))
      items.push_back({name, tensor.shape(), tensor.dtype()});
  }

  NamedTensors operator()(const BatchRequest& request) const {
    NamedTensors batch;
    for (const Item& item : items)
      batch.set(item.name, Tensor::empty(item.shape.with(0, request.rows), item.dtype));
    return batch;
  }

  std::vector<Item> items;
};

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

StepMeasurement dry_step(StepSetup setup, size_t budget) {
  setup.repeats = 0;
  setup.keep_gradients = false;
  setup.data.reset();
  setup.training.document_start.reset();  // A dry run's tokens mean nothing.
  if (setup.task)
    setup.task->training = BatchSource::generated(RowLayout(setup.task->training, setup.context()));
  const memory::DryRun dry_run;
  memory::set_limit(setup.device, budget);
  return measure_step(setup);
}

int ring_of(const StepSetup& setup) { return setup.ranks > 1 ? setup.training.ring : 1; }

// The number of parts into which the ranks divide a batch.
int batch_parts(const StepSetup& setup) { return std::max(1, setup.ranks / setup.tensor / ring_of(setup)); }

// The least recomputation, from the setup's on, with which this attention fits.
std::optional<Recompute> least_recompute(StepSetup setup, Backend attention, size_t budget) {
  setup.set_attention(attention);
  for (const Recompute mode : {Recompute::none, Recompute::qkv, Recompute::block}) {
    if (mode < setup.recompute()) continue;
    setup.set_recompute(mode);
    if (plan_step(setup, budget)) return mode;
  }
  return std::nullopt;
}

// The largest smaller batch that divides a step's windows and fits, or 0.
int smaller_batch(StepSetup setup, int windows, size_t budget) {
  for (int batch = std::min(max_batch(setup, budget), setup.training.batch - 1); batch > 0; --batch) {
    setup.training.batch = batch;
    setup.training.accumulate = std::min(2, windows / batch);  // later ones need what the second does
    if (windows % batch == 0 && plan_step(setup, budget)) return batch;
  }
  return 0;
}

}  // namespace

std::optional<StepMeasurement> plan_step(StepSetup setup, size_t budget) {
  if (is_too_large_to_plan(setup)) return std::nullopt;
  try {
    return dry_step(std::move(setup), budget);
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
}

void require_room_for_step(const StepSetup& setup) {
  const size_t limit = memory::limit(setup.device);
  StepSetup shortened = setup;
  shortened.training.accumulate =
      std::min(2, setup.training.accumulate);  // later batches need what the second does
  if (is_too_large_to_plan(shortened)) return;
  try {
    dry_step(shortened, limit);
  } catch (const OutOfMemory& error) {
    const std::optional<StepMeasurement> whole = plan_step(shortened);
    throw OutOfMemory(detail::join(
        error.what(), whole ? "\nThe whole step needs " + memory::format_bytes(whole->peak_bytes) : "", "\n",
        flags_that_fit(setup, limit)));
  } catch (const Error&) {  // The real step will say what else is wrong.
  }
}

int max_batch(StepSetup setup, size_t budget) {
  const int parts = batch_parts(setup);
  return parts * largest(kMostTokens / setup.context() / setup.training.accumulate / parts, [&](int rows) {
           setup.training.batch = parts * rows;
           return plan_step(setup, budget).has_value();
         });
}

bool StepSetup::can_take_context(int other) const {
  StepSetup changed = *this;
  changed.set_context(other);
  if (!task || other == context()) return task || other <= changed.model.context;
  try {
    if (RowLayout(task->training, other).items == RowLayout(task->training, context()).items) return false;
    with_planned_tape(changed, [](const Tape&) {});
    return true;
  } catch (const Error&) {
    return false;
  }
}

void with_planned_tape(const StepSetup& setup, const std::function<void(const Tape&)>& use) {
  const RowLayout layout(setup.task ? setup.task->training : BatchSource(Dataset(std::vector<int32_t>())),
                         setup.context());
  const memory::DryRun dry_run;
  const std::shared_ptr<Model> model = setup.make_model();
  model->split_over(detail::tensor_ranks_of(Group::planned(setup.ranks), setup.tensor));
  const NamedTensors batch =
      layout({detail::ceil_div(setup.training.batch, batch_parts(setup)), setup.context()}).to(setup.device);
  const Tape tape;
  model->loss(batch, {.training = true, .attention = setup.attention(), .recompute = setup.recompute()});
  use(tape);
}

int max_context(StepSetup setup, size_t budget) {
  const StepSetup given = setup;
  const auto fits = [&](int context) {
    setup.set_context(context);
    return (setup.task || given.can_take_context(context)) && plan_step(setup, budget).has_value();
  };
  const int most = std::min(1 << 24, kMostTokens / setup.training.batch / setup.training.accumulate);
  if (setup.task) {  // Its model may take only some contexts, so we try the multiples of the one that it has.
    const int unit = setup.context();
    return unit * largest(most / unit, [&](int multiple) {
             return given.can_take_context(unit * multiple) && fits(unit * multiple);
           });
  }
  const int unit = 64 * ring_of(setup);
  if (!fits(unit)) return ring_of(setup) == 1 ? largest(unit - 1, fits) : 0;
  return unit * largest(most / unit, [&](int multiple) { return fits(unit * multiple); });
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
  const int windows = setup.training.batch * setup.training.accumulate;
  if (const int batch = smaller_batch(setup, windows, budget); batch > 0)
    offer("--batch ", batch, " --accumulate ", windows / batch);
  if (const int context = max_context(setup, budget); context >= 16 && context < setup.context())
    offer("--context ", context);
  return lines.empty() ? "No one flag makes it fit: use a smaller model, or see what `flashtape plan` finds"
                       : "Any one of these would fit:" + lines;
}

}  // namespace ft
