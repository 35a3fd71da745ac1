// The steps come in transformers' order: the repetition penalty, the temperature, top-k, top-p and min-p.
#include "flashtape/models/sampling.h"

#include <cmath>
#include <numeric>
#include <set>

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

void penalise_repeats(std::vector<double>& logits, const std::vector<int32_t>& text, double penalty) {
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

int32_t draw_token(std::vector<double> logits, const std::vector<int32_t>& text,
                   const SamplingOptions& options, double uniform) {
  require(std::ranges::all_of(logits, [](double logit) { return std::isfinite(logit); }),
          "generate: the model's logits are not finite");
  if (options.repetition_penalty != 1) penalise_repeats(logits, text, options.repetition_penalty);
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

  const double chosen = uniform * total_weight(candidates);
  double sum = 0;
  for (const Candidate& candidate : candidates) {
    sum += candidate.weight;
    if (sum > chosen) return candidate.id;
  }
  return candidates.back().id;
}

}  // namespace ft::detail
