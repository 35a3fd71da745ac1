#include "flashtape/train/measure.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/attention/problem.h"
#include "flashtape/train/stopwatch.h"
#include "flashtape/train/trainer.h"

namespace ft {
namespace {

using detail::Stopwatch;
using Work = std::function<void()>;

// The median time of one call. A burst of calls between synchronisations hides the latency of launches.
double median_ms(const Work& work, Device device, double warmup_seconds, int repeats, int burst) {
  for (const Stopwatch warmup; warmup.seconds() < warmup_seconds; synchronize(device)) work();
  std::vector<double> times;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const Stopwatch watch;
    for (int call = 0; call < burst; ++call) work();
    synchronize(device);
    times.push_back(watch.seconds() * 1e3 / burst);
  }
  std::sort(times.begin(), times.end());
  return (times[(repeats - 1) / 2] + times[repeats / 2]) / 2;
}

double kernel_ms(const Work& work, const AttentionSetup& setup) {
  if (setup.device == Device::cpu) return median_ms(work, setup.device, 1, 5, 1);
  work();  // so that the capture finds its memory mapped and its kernels loaded
  const Work replay = detail::gpu::capture([&] {
    for (int call = 0; call < setup.calls; ++call) work();
  });
  return median_ms(replay, setup.device, 1, 7, 2) / setup.calls;
}

}  // namespace

StepMeasurement measure_step(const StepSetup& setup) {
  require(setup.batch >= 1 && setup.repeats >= 1, "the batch and the number of repeats must be positive");
  const Device device = setup.device;
  memory::release_cache(device);
  random::seed(setup.seed);
  const Gpt model(setup.model, device, setup.dtype);
  AdamW optimizer(model.parameters(), {.learning_rate = 3e-4});
  const auto tokens = [&] {
    return random::integers({setup.batch, setup.model.context}, setup.model.vocab, device);
  };
  const Batch batch{tokens(), tokens()};
  memory::reset_peak(device);

  StepMeasurement result{};
  const Stopwatch first;
  {
    Tape tape;
    const Var loss = model.loss(batch.inputs, batch.targets);
    result.attention_saved_bytes = attention_saved_bytes(device);
    result.saved_bytes = memory::usage(device).live_by_role[Role::saved];
    tape.backward(loss);
    optimizer.step();
    result.loss = loss.item();
  }
  result.first_step_s = first.seconds();
  const int burst = device == Device::cuda && setup.warmup_seconds > 0 ? 4 : 1;
  result.step_ms = median_ms([&] { train_step(model, optimizer, batch); }, device, setup.warmup_seconds,
                             setup.repeats, burst);
  result.peak_bytes = memory::usage(device).peak;
  result.reserved_bytes = memory::usage(device).reserved;
  return result;
}

AttentionMeasurement measure_attention(const AttentionSetup& setup) {
  require(setup.calls >= 1, "the number of calls must be positive");
  const auto draw = [&] { return random::normal(setup.shape, 1, setup.dtype, setup.device); };
  const Tensor q = draw(), k = draw(), v = draw(), d_o = draw();
  const AttentionOptions& options = setup.options;
  const Backend backend = choose_backend(q, k, v, options);
  const double forward_ms = kernel_ms([&] { attention(q, k, v, options); }, setup);
  if (backend != Backend::unfused) {
    const AttentionState state = attention_forward(q, k, v, options);
    const double backward_ms = kernel_ms([&] { attention_backward(q, k, v, state, d_o, options); }, setup);
    if (backend != Backend::flash3_fp8) return {backend, forward_ms, backward_ms};
    return {backend, forward_ms, backward_ms,
            kernel_ms([&] { detail::quantize_only(q, k, v, options); }, setup)};
  }
  // An op that takes the gradients and does nothing with them: a parameter would add a conversion to f32.
  const Var anchor = Var::parameter(Tensor::zeros({}));
  const auto input = [&](const Tensor& x) { return record("input", {anchor}, x, {}, [](Backward&) {}); };
  const auto both = [&] {
    Tape tape;
    tape.backward(attention(input(q), input(k), input(v), options), d_o);
  };
  return {backend, forward_ms, kernel_ms(both, setup) - forward_ms};
}

}  // namespace ft
