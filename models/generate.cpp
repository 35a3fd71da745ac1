#include "flashtape/models/generate.h"

#include <numeric>

#include "flashtape/core/philox.h"
#include "flashtape/models/sampling.h"

namespace ft {
namespace {

using Ids = std::vector<int32_t>;

constexpr int kPageSize = 64;

void check(const std::vector<Ids>& prompts, const SamplingOptions& options) {
  for (const Ids& prompt : prompts) require(!prompt.empty(), "generate: the prompt needs at least one token");
  detail::check_sampling(options);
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
std::vector<Tensor> next_logits(const LanguageModel& model, KvCache* cache, const std::vector<Ids>& texts,
                                const std::vector<int>& active) {
  std::vector<Tensor> logits(texts.size());
  std::vector<int> stepping, started;
  Ids last_tokens;
  for (const int s : active) {
    const Ids& text = texts[s];
    const int64_t size = std::ssize(text), cached = cache != nullptr ? cache->length(s) : 0;
    const auto row = [&](int64_t begin, int64_t end) {
      return Tensor::from<int32_t>({text.begin() + begin, text.begin() + end}, {1, end - begin});
    };
    const auto twin =
        std::find_if(started.begin(), started.end(), [&](int other) { return texts[other] == text; });
    if (cache == nullptr || size > model.context()) {
      logits[s] = model.logits(row(std::max<int64_t>(0, size - model.context()), size), true).value();
    } else if (cached > 0 && cached == size - 1) {
      stepping.push_back(s);
      last_tokens.push_back(text.back());
    } else if (twin != started.end()) {
      cache->fork(*twin, s);
      logits[s] = logits[*twin];
    } else {
      logits[s] = model.next_logits(row(cached, size), *cache, {s}, row(0, cached));
      started.push_back(s);
    }
  }
  if (cache == nullptr || stepping.empty()) return logits;
  const Tensor inputs = Tensor::from(last_tokens, {std::ssize(stepping), 1});
  const Tensor rows =
      model.next_logits(inputs, *cache, stepping, all_but_last(texts, stepping)).to(Device::cpu);
  for (int row = 0; const int s : stepping) logits[s] = rows.select(0, row++);
  return logits;
}

std::vector<Ids> continue_texts(const LanguageModel& model, KvCache* cache, std::vector<Ids> texts,
                                const SamplingOptions& options) {
  const int vocab = std::min(model.vocab(), options.vocab.value_or(model.vocab()));
  const NoGrad no_grad;
  std::vector<Ids> results(texts.size());
  std::vector<int> active(texts.size());
  std::iota(active.begin(), active.end(), 0);
  const detail::Philox philox(options.seed);
  for (int step = 0; step < options.tokens && !active.empty(); ++step) {
    const std::vector<Tensor> logits = next_logits(model, cache, texts, active);
    for (const int s : std::exchange(active, {})) {
      const double uniform = static_cast<double>(philox.bits64(int64_t{s} << 32 | step) >> 11) * 0x1p-53;
      const int32_t id =
          detail::draw_token(logits[s].slice(-1, 0, vocab).to_vector<double>(), texts[s], options, uniform);
      if (id == options.stop_token || std::ranges::count(options.stop_tokens, id) > 0) continue;
      texts[s].push_back(id);
      results[s].push_back(id);
      if (options.on_token) options.on_token(s, id);
      if (!options.should_stop || !options.should_stop(s)) active.push_back(s);
    }
  }
  return results;
}

}  // namespace

std::vector<Ids> generate_batch(const LanguageModel& model, const std::vector<Ids>& prompts,
                                const SamplingOptions& options) {
  check(prompts, options);
  if (prompts.empty()) return {};
  std::optional<KvCache> cache = make_cache(model, prompts, options.tokens);
  return continue_texts(model, cache ? &*cache : nullptr, prompts, options);
}

Ids generate(const LanguageModel& model, const Ids& prompt, const SamplingOptions& options, KvCache& cache) {
  check({prompt}, options);
  require(cache.length(0) < std::ssize(prompt), "generate: the cache has ", cache.length(0),
          " tokens, but may have only a part of the prompt's ", prompt.size());
  return continue_texts(model, &cache, {prompt}, options).front();
}

Ids generate(const LanguageModel& model, const Ids& prompt, const SamplingOptions& options) {
  return generate_batch(model, {prompt}, options).front();
}

}  // namespace ft
