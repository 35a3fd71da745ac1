#include "flashtape/train/inspect/measure.h"

#include <bit>
#include <numeric>
#include <random>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

using detail::median_ms;
using detail::Stopwatch;
using Work = std::function<void()>;

double kernel_ms(const Work& work, Device device, int calls = 10) {
  if (device == Device::cpu) return median_ms(work, device, 1, 5, 1);
  work();  // so that the capture finds its memory mapped and its kernels loaded
  const Work replay = detail::gpu::capture([&] {
    for (int call = 0; call < calls; ++call) work();
  });
  return median_ms(replay, device, 1, 7, 2) / calls;
}

Pattern chosen_blocks(int length) {
  const int size = std::max(Pattern::kTile, detail::ceil_div(length, 64)),
            count = detail::ceil_div(length, size);
  std::mt19937 engine;  // NOLINT: the same blocks in every run
  std::vector<int32_t> chosen(size_t(count) * count);
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = engine() % 5 == 0 || i % (count + 1) == 0 ? 1 : 0;
  return Pattern::from_blocks(Tensor::from(chosen, {count, count}).to(DType::boolean), size);
}

// A noisy block sees itself and the clean blocks before it. The clean ones are causal, block by block.
Pattern block_diffusion(int length) {
  const int half = length / 2;
  return Pattern::from_intervals(length, length, [&](int i) -> std::vector<Interval> {
    const int first = (i < half ? i : i - half) / 32 * 32;
    if (i < half) return {{first, std::min(first + 32, half)}, {half, half + first}};
    return {{half, std::min(half + first + 32, length)}};
  });
}

}  // namespace

const std::vector<std::string>& sample_pattern_names() {
  static const std::vector<std::string> names{"prefix", "window",    "neighbourhood",
                                              "blocks", "diffusion", "shared-prefix"};
  return names;
}

Pattern sample_pattern(std::string_view name, int length) {
  const auto cut = [&](const Pattern& x) {
    return x.keys() == length ? x : x.slice({0, length}, {0, length});
  };
  const auto width = static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::sqrt(length))));
  if (name == "prefix") return Pattern::prefix(length, length / 8);
  if (name == "window") return Pattern::window(length, {std::max(0, length / 16 - 1), 0}, 4);
  if (name == "neighbourhood") return cut(Pattern::neighbourhood(detail::ceil_div(length, width), width, 6));
  if (name == "blocks") return cut(chosen_blocks(length));
  if (name == "diffusion") return block_diffusion(length);
  require(name == "shared-prefix", "there is no sample pattern '", name, "'");
  return Pattern::shared_prefix(length - length / 16 * 8, std::vector<int64_t>(8, length / 16));
}

double detail::median_ms(const Work& work, Device device, double warmup_seconds, int repeats, int burst) {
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

AttentionMeasurement measure_attention(const AttentionSetup& setup) {
  require(setup.calls >= 1, "the number of calls must be positive");
  const auto draw = [&](const Shape& shape) { return random::normal(shape, 1, setup.dtype, setup.device); };
  const Shape kv = setup.kv_heads > 0 ? setup.shape.with(-2, setup.kv_heads) : setup.shape;
  const auto given_or_drawn = [&](const Tensor& given, const Shape& shape) {
    return given.defined() ? given.to(setup.dtype).to(setup.device) : draw(shape);
  };
  const Tensor q = given_or_drawn(setup.q, setup.shape), k = given_or_drawn(setup.k, kv),
               v = given_or_drawn(setup.v, setup.value_size > 0 ? kv.with(-1, setup.value_size) : kv),
               d_o = draw(q.shape().with(-1, v.dim(-1)));
  const AttentionOptions& options = setup.options;
  const Backend backend = choose_backend(q, k, v, options);
  const double forward_ms = kernel_ms([&] { attention(q, k, v, options); }, setup.device, setup.calls);
  if (backend != Backend::unfused) {
    const AttentionState state = attention_forward(q, k, v, options);
    const double backward_ms =
        kernel_ms([&] { attention_backward(q, k, v, state, d_o, options); }, setup.device, setup.calls);
    if (backend != Backend::flash3_fp8) return {backend, forward_ms, backward_ms};
    return {backend, forward_ms, backward_ms,
            kernel_ms([&] { detail::quantize_only(q, k, v, options); }, setup.device, setup.calls)};
  }
  // An op that takes the gradients and does nothing with them: a parameter would add a conversion to f32.
  const Var anchor = Var::parameter(Tensor::zeros({}));
  const auto input = [&](const Tensor& x) { return record("input", {anchor}, x, {}, [](Backward&) {}); };
  const auto both = [&] {
    Tape tape;
    tape.backward(attention(input(q), input(k), input(v), options), d_o);
  };
  return {backend, forward_ms, kernel_ms(both, setup.device, setup.calls) - forward_ms};
}

double measure_decode(const KvCacheOptions& options, int heads, Backend backend) {
  KvCache cache(options);
  std::vector<int> all(options.sequences);
  std::iota(all.begin(), all.end(), 0);
  const auto draw = [&](int tokens, int head_count) {
    return random::normal({options.sequences, tokens, head_count, options.dim}, 1, options.dtype,
                          options.device);
  };
  for (int left = options.capacity - 1; left > 0;) {
    const int tokens = std::min(left, options.capacity / 8 + 1);
    const Tensor k = draw(tokens, options.kv_heads), v = draw(tokens, options.kv_heads);
    cache.extend(all, tokens);
    cache.attend(0, k, k, v, {.window = {0, 0}});
    left -= tokens;
  }
  cache.extend(all, 1);
  const Tensor q = draw(1, heads), k = draw(1, options.kv_heads), v = draw(1, options.kv_heads);
  return kernel_ms([&] { cache.attend(0, q, k, v, {.backend = backend}); }, options.device);
}

double measure_copy_rate(size_t bytes, Device device) {
  const Tensor from = random::normal({static_cast<int64_t>(bytes / 32 + 1) * 8}, 1, DType::f32, device),
               to = Tensor::like(from);
  return 2e3 * static_cast<double>(from.bytes()) / kernel_ms([&] { to.copy_from(from); }, device);
}

double measure_product_rate(Device device, DType dtype) {
  const int64_t size = device == Device::cuda ? 8192 : 1536;
  const Tensor a = random::normal({size, size}, 1, dtype, device),
               b = random::normal({size, size}, 1, dtype, device);
  return 2e3 * static_cast<double>(size * size * size) / kernel_ms([&] { linear(a, b); }, device);
}

}  // namespace ft
