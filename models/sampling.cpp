#include "flashtape/models/sampling.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "flashtape/core/kernel.h"

namespace ft::detail {
namespace {

float largest_of(std::span<const float> values) {
  float largest = -kInfinity<float>;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < values.size(); ++i) largest = std::max(largest, values[i]);
  return largest;
}

// Gives each logit its probability over that of the likeliest, and returns the sum.
double weigh(std::span<const float> logits, float largest, float inverse_temperature,
             std::vector<float>& weights) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < logits.size(); ++i)
    total += weights[i] = math::exp((logits[i] - largest) * inverse_temperature);
  return total;
}

void edit_logits(std::vector<float>& logits, const Draw& draw) {
  if (const auto penalty = static_cast<float>(draw.options.repetition_penalty); penalty != 1) {
    for (const int32_t id : std::set(draw.text.begin(), draw.text.end())) {
      if (id < std::ssize(logits)) logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
    }
  }
  for (const int32_t id : draw.suppressed(std::ssize(logits))) logits[id] = kSuppressedLogit;
}

// Leaves those of `ids` that top-k and top-p keep, from the likeliest down.
void keep_likeliest(std::vector<int32_t>& ids, const std::vector<float>& logits,
                    const std::vector<float>& weights, const SamplingOptions& options) {
  const auto is_likelier = [&](int32_t a, int32_t b) {
    return std::pair(-logits[a], a) < std::pair(-logits[b], b);
  };
  if (options.top_k > 0) {
    const auto end = ids.begin() + std::min<int64_t>(options.top_k, std::ssize(ids));
    std::partial_sort(ids.begin(), end, ids.end(), is_likelier);
    ids.erase(end, ids.end());
  }
  if (options.top_p == 1) return;
  double total = 0;
  for (const int32_t id : ids) total += weights[id];
  // All that lie under this together have less than what p leaves, so they need not be sorted.
  const double negligible = (1 - options.top_p) * total / static_cast<double>(ids.size());
  std::erase_if(ids, [&](int32_t id) { return weights[id] < negligible; });
  std::ranges::sort(ids, is_likelier);
  size_t kept = 0;
  for (double sum = 0; kept < ids.size() && sum < options.top_p * total;) sum += weights[ids[kept++]];
  ids.resize(kept);
}

// `weights` is a workspace.
int32_t choose(std::vector<float> logits, const Draw& draw, std::vector<float>& weights) {
  edit_logits(logits, draw);
  const float largest = largest_of(logits);
  if (draw.options.temperature == 0)
    return static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());

  weigh(logits, largest, draw.inverse_temperature(), weights);
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  keep_likeliest(ids, logits, weights, draw.options);
  if (draw.options.min_p > 0)
    std::erase_if(ids, [&](int32_t id) { return weights[id] < draw.options.min_p; });
  double total = 0, sum = 0;
  for (const int32_t id : ids) total += weights[id];
  for (const int32_t id : ids) {
    sum += weights[id];
    if (sum > draw.uniform * total) return id;
  }
  return ids.back();
}

Drawn draw_on_cpu(std::span<const float> logits, const Draw& draw) {
  int faults = 0;
  for (const float logit : logits) faults += std::isfinite(logit) ? 0 : 1;
  if (faults > 0) return {-1, 0};
  std::vector<float> weights(logits.size());
  const int32_t id = choose({logits.begin(), logits.begin() + draw.vocab(std::ssize(logits))}, draw, weights);
  const float largest = largest_of(logits);
  return {id, logits[id] - largest - static_cast<float>(std::log(weigh(logits, largest, 1, weights)))};
}

}  // namespace

std::vector<int32_t> Draw::suppressed(int64_t width) const {
  std::vector<int32_t> ids = options.suppressed_tokens;
  if (is_first)
    ids.insert(ids.end(), options.suppressed_first_tokens.begin(), options.suppressed_first_tokens.end());
  std::erase_if(ids, [&](int32_t id) { return id < 0 || id >= width; });
  return ids;
}

float Draw::inverse_temperature() const {
  return static_cast<float>(std::clamp<double>(1 / options.temperature, FLT_MIN, FLT_MAX));
}

void check_sampling(const SamplingOptions& options) {
  require(options.tokens >= 0, "generate: the number of tokens cannot be negative, got ", options.tokens);
  require(options.temperature >= 0, "generate: the temperature must be 0 or more, got ", options.temperature);
  require(options.top_k >= 0, "generate: top-k cannot be negative, got ", options.top_k);
  require(0 < options.top_p && options.top_p <= 1, "generate: top-p must be in (0, 1], got ", options.top_p);
  require(0 <= options.min_p && options.min_p <= 1, "generate: min-p must be in [0, 1], got ", options.min_p);
  require(1e-3 <= options.repetition_penalty && options.repetition_penalty <= 1e3,
          "generate: the repetition penalty must be from 0.001 to 1000, got ", options.repetition_penalty);
  require(options.vocab.value_or(1) >= 1, "generate: the vocabulary must be positive");
}

std::vector<Drawn> draw_tokens(const Tensor& logits, std::span<const Draw> draws) {
  std::vector<Drawn> drawn(draws.size());
  if (dry_run()) return drawn;
  if (logits.dim(1) > 1 && logits.strides()[1] != 1) return draw_tokens(logits.contiguous(), draws);
  if (logits.device() == Device::cpu) {
    const Tensor rows = logits.to(DType::f32);
    parallel_tasks(rows.dim(0), [&](int64_t row, int /*thread*/) {
      drawn[row] =
          draw_on_cpu({rows.data<float>() + row * rows.strides()[0], size_t(rows.dim(1))}, draws[row]);
    });
  } else {
    const Tensor results = Tensor::empty({logits.dim(0), 2}, DType::i32, Device::cuda);
    run(Device::cuda, DrawOnGpu{logits, draws, results});
    std::memcpy(drawn.data(), results.to(Device::cpu).raw(), results.bytes());
  }
  require(std::ranges::count(drawn, -1, &Drawn::id) == 0, "generate: the model's logits are not finite");
  return drawn;
}

}  // namespace ft::detail
