#include "flashtape/models/generate.h"

#include <cmath>

#include "flashtape/core/philox.h"

namespace ft {
namespace {

// `uniform` is in [0, 1).
int32_t draw(const std::vector<double>& logits, double temperature, double uniform) {
  for (const double logit : logits)
    require(std::isfinite(logit), "generate: the model's logits are not finite");
  const auto best = std::max_element(logits.begin(), logits.end());
  if (temperature == 0) return static_cast<int32_t>(best - logits.begin());
  std::vector<double> cumulative;
  cumulative.reserve(logits.size());
  double total = 0;
  for (const double logit : logits) cumulative.push_back(total += std::exp((logit - *best) / temperature));
  return static_cast<int32_t>(std::upper_bound(cumulative.begin(), cumulative.end() - 1, uniform * total) -
                              cumulative.begin());
}

}  // namespace

std::vector<int32_t> generate(const Gpt& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options) {
  require(!prompt.empty(), "generate: the prompt needs at least one token");
  require(options.tokens >= 0, "generate: the number of tokens cannot be negative, got ", options.tokens);
  require(options.temperature >= 0, "generate: the temperature must be 0 or more, got ", options.temperature);
  const detail::Philox philox(options.seed);
  std::vector<int32_t> ids = prompt;
  for (int i = 0; i < options.tokens; ++i) {
    const int64_t seen = std::min<int64_t>(std::ssize(ids), model.config().context);
    const Tensor window = Tensor::from<int32_t>({ids.end() - seen, ids.end()}, {1, seen});
    const double uniform = static_cast<double>(philox.bits64(i) >> 11) * 0x1p-53;
    ids.push_back(draw(model.logits(window, true).value().to_vector<double>(), options.temperature, uniform));
    if (options.on_token) options.on_token(ids.back());
  }
  return {ids.begin() + std::ssize(prompt), ids.end()};
}

}  // namespace ft
