#include "flashtape/train/inspect/step.h"

#include <map>
#include <set>

#include "flashtape/core/philox.h"
#include "flashtape/core/storage.h"
#include "flashtape/train/inspect/measure.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

using namespace detail;

struct Rig {
  explicit Rig(const StepSetup& setup) : model(make_model(setup)), trainer(make_trainer(setup, model)) {}

  static Gpt make_model(const StepSetup& setup) {
    memory::release_cache(setup.device);
    random::seed(setup.training.seed);
    return Gpt(setup.model, setup.device, setup.dtype);
  }

  static Trainer make_trainer(const StepSetup& setup, const Gpt& model) {
    TrainOptions options = setup.training;
    options.steps = INT32_MAX;
    options.optimizer.group = {};
    options.ring = 1;
    if (setup.data) return {model, *setup.data, *setup.data, options};
    std::vector<int32_t> tokens(setup.model.context + (dry_run() ? 1 : 1 << 20));
    const Philox philox(options.seed);
    for (size_t i = 0; i < tokens.size() && !dry_run(); ++i)
      tokens[i] = static_cast<int32_t>(philox.bits64(i) % setup.model.vocab);
    const Dataset data(std::move(tokens));
    return {model, data, data, options};
  }

  Gpt model;
  Trainer trainer;
};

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

StepMeasurement measure_step(const StepSetup& setup) {
  require(setup.repeats >= 0, "the number of repeats cannot be negative");
  const Device device = setup.device;
  Rig rig(setup);
  StepMeasurement result;
  {
    const Stopwatch first;
    OpLog log(device);
    const Observer watch(SavedWatch(device, result));
    rig.trainer.step();
    result.ops = log.finish();
    result.first_step_s = first.seconds();
  }
  std::ranges::stable_sort(result.saved, std::greater(), &SavedTensor::bytes);
  if (!dry_run()) result.loss = rig.trainer.report().train_loss;
  if (setup.keep_gradients) result.gradients = rig.model.parameters().flat().grad.to_vector();

  result.step_ms = 1e3 * result.first_step_s;
  if (setup.repeats > 0) {
    const bool gpu = device == Device::cuda;
    for (int step = 0; gpu && setup.training.graph && step < 2; ++step)
      rig.trainer.step();  // until it is a graph
    result.step_ms = median_ms([&] { rig.trainer.step(); }, device, setup.warmup_seconds, setup.repeats,
                               gpu && setup.warmup_seconds > 0 ? 4 : 1);
  }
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
  Rig rig(setup);
  for (int step = 0; step < (setup.device == Device::cuda ? 8 : 2); ++step) rig.trainer.step();
  OpLog log(setup.device);
  rig.trainer.step();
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
