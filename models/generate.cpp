#include "flashtape/models/generate.h"

#include <cmath>
#include <numeric>

#include "flashtape/core/philox.h"

namespace ft {
namespace {

using Ids = std::vector<int32_t>;

constexpr int kPageSize = 64;

// `uniform` is in [0, 1).
int32_t draw(const std::vector<double>& logits, const SamplingOptions& options, double uniform) {
  for (const double logit : logits)
    require(std::isfinite(logit), "generate: the model's logits are not finite");
  const auto best = std::max_element(logits.begin(), logits.end());
  if (options.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  Ids ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (options.top_k > 0 || options.top_p < 1) {
    const int64_t kept =
        options.top_k > 0 ? std::min<int64_t>(options.top_k, std::ssize(ids)) : std::ssize(ids);
    std::partial_sort(ids.begin(), ids.begin() + kept, ids.end(), [&](int32_t a, int32_t b) {
      return std::pair(-logits[a], a) < std::pair(-logits[b], b);
    });
    ids.resize(kept);
  }
  std::vector<double> cumulative;
  cumulative.reserve(ids.size());
  double total = 0;
  for (const int32_t id : ids)
    cumulative.push_back(total += std::exp((logits[id] - *best) / options.temperature));
  const auto last = std::lower_bound(cumulative.begin(), cumulative.end() - 1, options.top_p * total);
  return ids[std::upper_bound(cumulative.begin(), last, uniform * *last) - cumulative.begin()];
}

void check(const std::vector<Ids>& prompts, const SamplingOptions& options) {
  for (const Ids& prompt : prompts) require(!prompt.empty(), "generate: the prompt needs at least one token");
  require(options.tokens >= 0, "generate: the number of tokens cannot be negative, got ", options.tokens);
  require(options.temperature >= 0, "generate: the temperature must be 0 or more, got ", options.temperature);
  require(options.top_k >= 0, "generate: top-k cannot be negative, got ", options.top_k);
  require(0 < options.top_p && options.top_p <= 1, "generate: top-p must be in (0, 1], got ", options.top_p);
  require(options.vocab.value_or(1) >= 1, "generate: the vocabulary must be positive");
}

// With room for these tokens after each prompt; or none, if the model takes no cache.
std::optional<KvCache> make_cache(const LanguageModel& model, const std::vector<Ids>& prompts, int tokens) {
  if (!model.cache_layout()) return std::nullopt;
  KvCacheOptions layout = model.cache_options(static_cast<int>(prompts.size()));
  layout.page_size = kPageSize;
  for (const Ids& prompt : prompts) {
    const int64_t most = std::min<int64_t>(std::ssize(prompt) + tokens, layout.capacity);
    layout.pages += static_cast<int>(most / kPageSize + 1);
  }
  return KvCache(layout);
}

// A row for each of the chosen texts, which ends just before its last token.
Tensor all_but_last(const std::vector<Ids>& texts, const std::vector<int>& chosen) {
  int64_t width = 0;
  for (const int s : chosen) width = std::max(width, std::ssize(texts[s]) - 1);
  Tensor rows = Tensor::zeros({std::ssize(chosen), width}, DType::i32);
  for (int32_t* end = rows.mutable_data<int32_t>(); const int s : chosen)
    std::copy_backward(texts[s].begin(), texts[s].end() - 1, end += width);
  return rows;
}

// The logits after each of the `active` texts. Those that the cache has but for their last token go together.
std::vector<Tensor> next_logits(const LanguageModel& model, std::optional<KvCache>& cache,
                                const std::vector<Ids>& texts, const std::vector<int>& active) {
  std::vector<Tensor> logits(texts.size());
  std::vector<int> stepping, started;
  Ids last_tokens;
  for (const int s : active) {
    const Ids& text = texts[s];
    const int64_t seen = std::min<int64_t>(std::ssize(text), model.context());
    const auto window = [&] { return Tensor::from<int32_t>({text.end() - seen, text.end()}, {1, seen}); };
    const auto twin =
        std::find_if(started.begin(), started.end(), [&](int other) { return texts[other] == text; });
    if (!cache || seen < std::ssize(text)) {
      logits[s] = model.logits(window(), true).value();
    } else if (cache->length(s) > 0) {
      stepping.push_back(s);
      last_tokens.push_back(text.back());
    } else if (twin != started.end()) {
      cache->fork(*twin, s);
      logits[s] = logits[*twin];
    } else {
      logits[s] = model.next_logits(window(), *cache, {s}, Tensor::zeros({1, 0}, DType::i32));
      started.push_back(s);
    }
  }
  if (!cache || stepping.empty()) return logits;
  const Tensor inputs = Tensor::from(last_tokens, {std::ssize(stepping), 1});
  const Tensor rows =
      model.next_logits(inputs, *cache, stepping, all_but_last(texts, stepping)).to(Device::cpu);
  for (int row = 0; const int s : stepping) logits[s] = rows.select(0, row++);
  return logits;
}

}  // namespace

std::vector<Ids> generate_batch(const LanguageModel& model, const std::vector<Ids>& prompts,
                                const SamplingOptions& options) {
  check(prompts, options);
  if (prompts.empty()) return {};
  const int vocab = std::min(model.vocab(), options.vocab.value_or(model.vocab()));
  const NoGrad no_grad;
  std::optional<KvCache> cache = make_cache(model, prompts, options.tokens);

  std::vector<Ids> texts = prompts, results(prompts.size());
  std::vector<int> active(prompts.size());
  std::iota(active.begin(), active.end(), 0);
  const detail::Philox philox(options.seed);
  for (int step = 0; step < options.tokens && !active.empty(); ++step) {
    const std::vector<Tensor> logits = next_logits(model, cache, texts, active);
    for (const int s : std::exchange(active, {})) {
      const double uniform = static_cast<double>(philox.bits64(int64_t{s} << 32 | step) >> 11) * 0x1p-53;
      const int32_t id = draw(logits[s].slice(-1, 0, vocab).to_vector<double>(), options, uniform);
      if (id == options.stop_token) continue;
      texts[s].push_back(id);
      results[s].push_back(id);
      active.push_back(s);
      if (options.on_token) options.on_token(s, id);
    }
  }
  return results;
}

Ids generate(const LanguageModel& model, const Ids& prompt, const SamplingOptions& options) {
  return generate_batch(model, {prompt}, options).front();
}

}  // namespace ft
