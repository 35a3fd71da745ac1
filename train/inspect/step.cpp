#include "flashtape/train/inspect/step.h"

#include <map>

#include "flashtape/core/storage.h"
#include "flashtape/train/inspect/measure.h"
#include "flashtape/train/layout.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

using namespace detail;

// Notes what the tape holds when backward starts, and each saved storage as backward meets it.
class SavedWatch {
 public:
  SavedWatch(Device device, StepMeasurement& result) : device_(device), result_(result) {}

  void operator()(const OpEvent& event) {
    if (event.backward && !std::exchange(started_, true)) {
      result_.attention_saved_bytes = attention_saved_bytes(device_);
      result_.saved_bytes = memory::usage(device_).live_by_role[Role::saved];
      mark_ = ledger_mark(device_);
    }
    std::map<uint64_t, std::string> names;  // views of one storage, as packed q, k and v, are listed together
    for (const auto& [name, x] : event.saved) {
      const Storage& storage = *x.storage();
      if (storage.role() != Role::saved || storage.serial > mark_) continue;
      std::string& all = names[storage.serial];
      all += join(all.empty() ? "" : ", ", name);
      const auto [place, is_new] = places_.emplace(storage.serial, result_.saved.size());
      const char* part = static_cast<size_t>(x.bytes()) < storage.bytes ? "buffer of " : "";
      if (is_new) result_.saved.emplace_back();
      result_.saved[place->second] = {event.op, std::string(event.scope), all,
                                      join(part, x.dtype(), " ", x.shape()), storage.bytes};
    }
  }

 private:
  Device device_;
  StepMeasurement& result_;
  bool started_ = false;
  uint64_t mark_ = 0;
  std::map<uint64_t, size_t> places_;
};

}  // namespace

StepSetup StepSetup::of(const Task& task, Device device, DType dtype) {
  return {.training = task.recipe, .device = device, .dtype = dtype, .task = task};
}

Task StepSetup::chosen_task() const {
  if (task) return *task;
  const auto make = [preset = preset, config = model](const ModelSetup& setup) {
    GptConfig sized = config;
    sized.context = setup.context;
    return preset.make_model(sized, setup.device, setup.dtype);
  };
  const Dataset tokens = Dataset::random(model.vocab, training.seed);
  return {describe_sizes(model), make, tokens, tokens};
}

int StepSetup::context() const {
  if (training.context > 0) return training.context;
  require(!task,
          "to measure or plan a task, its recipe needs a context: the number of tokens that attention sees");
  return model.context;
}

std::shared_ptr<Model> StepSetup::make_model() const {
  return chosen_task().make_model({device, dtype, context()}, training.seed);
}

Trainer detail::make_trainer(const StepSetup& setup) {
  memory::release_cache(setup.device);
  TrainOptions options = setup.training;
  options.steps = INT32_MAX;
  options.eval_every = 0;
  options.short_context = options.sampled_softmax = 0;  // The last steps take the most time and memory.
  require(setup.ranks == 1 || dry_run(), "a step on several ranks can be planned, but not measured");
  options.optimizer.group = Group::planned(setup.ranks, setup.ranks - 1);
  if (setup.ranks == 1) options.ring = 1;
  const Group tensor_ranks = tensor_ranks_of(options.optimizer.group, setup.tensor);
  Task task = setup.chosen_task();
  const std::shared_ptr<Model> model = setup.make_model();
  model->split_over(tensor_ranks);
  options.context = context_for(*model, setup.context());
  if (!setup.pattern.empty()) {
    require(!task.objective.wrap, "--pattern does not suit this way to train");
    task.objective.loss = [pattern = sample_pattern(setup.pattern, options.context),
                           own = task.with_objective(model)](const Model&, const NamedTensors& batch,
                                                             const Pass& pass) {
      return detail::run_with(pass.with_pattern(pattern),
                              [&](const Pass& watched) { return own->loss(batch, watched); });
    };
  }
  return {task.with_objective(model), task.training, task.held_out, options};
}

StepMeasurement measure_step(const StepSetup& setup) {
  require(setup.repeats >= 0, "the number of repeats cannot be negative");
  const Device device = setup.device;
  Trainer trainer = make_trainer(setup);
  StepMeasurement result;
  {
    const Stopwatch first;
    OpLog log(device);
    const Observer watch(SavedWatch(device, result));
    trainer.step();
    result.ops = log.finish();
    result.first_step_s = first.seconds();
  }
  std::ranges::stable_sort(result.saved, std::greater(), &SavedTensor::bytes);
  if (!dry_run()) result.loss = trainer.report().train_loss;
  if (setup.keep_gradients) result.gradients = trainer.optimizer().parameters().flat().grad.to_vector();

  result.step_ms = 1e3 * result.first_step_s;
  if (setup.repeats > 0) {
    const bool gpu = device == Device::cuda;
    for (int step = 0; gpu && setup.training.graph && step < 2; ++step)
      trainer.step();  // until it is a graph
    result.step_ms = median_ms([&] { trainer.step(); }, device, setup.warmup_seconds, setup.repeats,
                               gpu && setup.warmup_seconds > 0 ? 4 : 1);
  }
  result.replayed = trainer.replayed();
  result.fp8_weights = trainer.fp8_weights();
  const memory::Usage usage = memory::usage(device);
  for (const Role role : {Role::parameter, Role::gradient, Role::optimizer})
    result.model_bytes += usage.live_by_role[role];
  result.logit_bytes = memory::peak_in_scope(device, "head/logits");
  result.peak_bytes = usage.peak;
  result.reserved_bytes = usage.reserved;
  return result;
}

// The host runs ahead by some replayed steps, so that the GPU's times have no waits in them.
std::vector<OpRecord> log_step(const StepSetup& setup) {
  Trainer trainer = make_trainer(setup);
  for (int step = 0; step < (setup.device == Device::cuda ? 8 : 2); ++step) trainer.step();
  OpLog log(setup.device);
  trainer.step();
  return log.finish();
}

std::vector<OpTime> profile_step(const StepSetup& setup) {
  const double bytes_per_ms =
      measure_copy_rate(setup.device == Device::cuda ? 1 << 28 : 1 << 24, setup.device) / 1e3;
  const double flops_per_ms = measure_product_rate(setup.device, setup.dtype) / 1e3;
  std::map<std::pair<std::string, bool>, OpTime> by_op;
  for (const OpRecord& r : log_step(setup)) {
    OpTime& time = by_op.try_emplace({r.op, r.backward}, OpTime{r.op, r.backward}).first->second;
    ++time.calls;
    time.ms += r.ms;
    time.floor_ms += std::max(r.bytes / bytes_per_ms, r.flops / flops_per_ms);
  }
  std::vector<OpTime> times;
  times.reserve(by_op.size());
  for (const auto& [key, time] : by_op) times.push_back(time);
  std::ranges::sort(times, std::greater(), &OpTime::ms);
  return times;
}

}  // namespace ft
