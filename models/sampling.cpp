#include "flashtape/models/sampling.h"

#include <cmath>
#include <numeric>
#include <set>

#include "flashtape/core/kernel.h"

namespace ft::detail {
namespace {

struct Candidate {
  int32_t id;
  double logit;
  double weight = 0;  // its probability over that of the likeliest
};

bool is_likelier(const Candidate& a, const Candidate& b) {
  return std::pair(-a.logit, a.id) < std::pair(-b.logit, b.id);
}

double total_weight(const std::vector<Candidate>& candidates) {
  return std::accumulate(candidates.begin(), candidates.end(), 0.0,
                         [](double sum, const Candidate& candidate) { return sum + candidate.weight; });
}

void penalise_repeats(std::vector<double>& logits, std::span<const int32_t> text, double penalty) {
  for (const int32_t id : std::set(text.begin(), text.end())) {
    if (id < std::ssize(logits)) logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
}

void keep_top_k(std::vector<Candidate>& candidates, int k) {
  const auto end = candidates.begin() + std::min<int64_t>(k, std::ssize(candidates));
  std::partial_sort(candidates.begin(), end, candidates.end(), is_likelier);
  candidates.erase(end, candidates.end());
}

void keep_top_p(std::vector<Candidate>& candidates, double p) {
  const double total = total_weight(candidates);
  // All that lie under this together have less than what p leaves, so they need not be sorted.
  const double negligible = (1 - p) * total / static_cast<double>(candidates.size());
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < negligible; });
  std::ranges::sort(candidates, is_likelier);
  size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < p * total;) sum += candidates[kept++].weight;
  candidates.resize(kept);
}

// Returns -1 if a logit is not finite.
int32_t draw_on_cpu(std::vector<double> logits, const Draw& draw, const SamplingOptions& options) {
  if (!std::ranges::all_of(logits, [](double logit) { return std::isfinite(logit); })) return -1;
  if (options.repetition_penalty != 1) penalise_repeats(logits, draw.text, options.repetition_penalty);
  const auto best = std::ranges::max_element(logits);
  if (options.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  for (int32_t id = 0; id < std::ssize(logits); ++id) candidates.push_back({id, logits[id]});
  if (options.top_k > 0) keep_top_k(candidates, options.top_k);
  for (Candidate& candidate : candidates)
    candidate.weight = std::exp((candidate.logit - *best) / options.temperature);
  if (options.top_p < 1) keep_top_p(candidates, options.top_p);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < options.min_p; });

  const double chosen = draw.uniform * total_weight(candidates);
  double sum = 0;
  for (const Candidate& candidate : candidates) {
    sum += candidate.weight;
    if (sum > chosen) return candidate.id;
  }
  return candidates.back().id;
}

}  // namespace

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

std::vector<int32_t> draw_tokens(const Tensor& logits, std::span<const Draw> draws,
                                 const SamplingOptions& options) {
  const Tensor ids = Tensor::empty({logits.dim(0)}, DType::i32, logits.device());
  if (logits.device() == Device::cpu) {
    for (int64_t row = 0; row < logits.dim(0); ++row)
      ids.mutable_data<int32_t>()[row] =
          draw_on_cpu(logits.select(0, row).to_vector<double>(), draws[row], options);
  } else {
    constexpr int64_t kMostLogitsAtOnce = 1 << 23;  // Sorting takes about 40 bytes for each.
    const int64_t rows = ceil_div(kMostLogitsAtOnce, logits.dim(1));
    for (int64_t begin = 0; begin < logits.dim(0); begin += rows) {
      const int64_t end = std::min(begin + rows, logits.dim(0));
      run(Device::cuda, DrawOnGpu{logits.slice(0, begin, end).to(DType::f32).contiguous(),
                                  draws.subspan(begin, end - begin), options, ids.slice(0, begin, end)});
    }
  }
  std::vector<int32_t> result = ids.to_vector<int32_t>();
  require(std::ranges::count(result, -1) == 0, "generate: the model's logits are not finite");
  return result;
}

}  // namespace ft::detail
