#include "flashtape/models/generate.h"

#include <numeric>

#include "flashtape/core/philox.h"
#include "flashtape/models/decoding_step.h"
#include "flashtape/models/sampling.h"
#include "flashtape/ops/arithmetic/arithmetic.h"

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

// Several texts that grow together. Text s is the cache's sequence s.
class Generation {
 public:
  Generation(const LanguageModel& model, KvCache* cache, std::vector<Ids> prompts,
             const SamplingOptions& options)
      : model_(model),
        cache_(cache),
        options_(options),
        texts_(std::move(prompts)),
        next_(texts_.size()),
        decoding_(model, options.graph) {}

  // The tokens that follow each prompt.
  std::vector<Ids> run() {
    const NoGrad no_grad;
    std::vector<Ids> results(texts_.size());
    std::vector<int> active(texts_.size());
    std::iota(active.begin(), active.end(), 0);
    for (; step_ < options_.tokens && !active.empty(); ++step_) {
      choose_next_tokens(active);
      for (const int s : std::exchange(active, {})) {
        const int32_t id = next_[s];
        if (std::ranges::count(options_.stop_tokens, id) > 0) continue;
        texts_[s].push_back(id);
        results[s].push_back(id);
        if (options_.on_token) options_.on_token(s, id);
        if (!options_.should_stop || !options_.should_stop(s)) active.push_back(s);
      }
    }
    return results;
  }

 private:
  void choose_next_tokens(const std::vector<int>& active) {
    std::map<Ids, std::vector<int>> starting;  // by their prompts
    std::vector<int> stepping;
    for (const int s : active) {
      const int64_t size = std::ssize(texts_[s]);
      if (cache_ == nullptr || size > model_.context()) {
        const Tensor window = row_of(texts_[s], std::max<int64_t>(0, size - model_.context()), size);
        draw(model_.logits(window, /*last_only=*/true).value().select(1, 0), {s});
      } else if (size > 1 && cache_->length(s) == size - 1) {
        stepping.push_back(s);
      } else {
        starting[texts_[s]].push_back(s);
      }
    }
    for (const auto& [prompt, sequences] : starting) draw(read_prompt(prompt, sequences), sequences);
    if (!stepping.empty()) draw(decoding_.run(*cache_, texts_, stepping), stepping);
  }

  // Reads what the cache lacks of a prompt, once for all of the sequences that have it.
  Tensor read_prompt(const Ids& prompt, const std::vector<int>& sequences) {
    const int first = sequences.front(), cached = cache_->length(first);
    const Tensor logits = model_.next_logits(row_of(prompt, cached, std::ssize(prompt)), *cache_, {first},
                                             row_of(prompt, 0, cached));
    for (const int twin : std::span(sequences).subspan(1)) cache_->fork(first, twin);
    return logits.broadcast_to(logits.shape().with(0, std::ssize(sequences)));
  }

  // A token's random number depends only on the seed, its text's number and the step.
  void draw(const Tensor& logits, const std::vector<int>& sequences) {
    const detail::Philox philox(options_.seed);
    std::vector<detail::Draw> draws;
    draws.reserve(sequences.size());
    for (const int s : sequences)
      draws.push_back(
          {texts_[s], static_cast<double>(philox.bits64(int64_t{s} << 32 | step_) >> 11) * 0x1p-53});
    const int vocab = std::min(model_.vocab(), options_.vocab.value_or(model_.vocab()));
    const Ids ids = detail::draw_tokens(without_suppressed(logits.slice(1, 0, vocab)), draws, options_);
    for (size_t row = 0; row < ids.size(); ++row) next_[sequences[row]] = ids[row];
  }

  // Their logits stay finite, since any other counts as the model's fault.
  Tensor without_suppressed(const Tensor& logits) {
    if (options_.suppressed_tokens.empty() && (step_ > 0 || options_.suppressed_first_tokens.empty()))
      return logits;
    if (step_ <= 1) {
      Ids ids = step_ == 0 ? options_.suppressed_first_tokens : Ids();
      ids.insert(ids.end(), options_.suppressed_tokens.begin(), options_.suppressed_tokens.end());
      std::vector<float> offsets(logits.dim(1));
      for (const int32_t id : ids) {
        if (0 <= id && id < logits.dim(1)) offsets[id] = -1e30F;
      }
      offsets_ = Tensor::from(offsets).to(accumulator_of(logits.dtype())).to(logits.device());
    }
    return (Var(logits.to(offsets_.dtype())) + offsets_).value();
  }

  static Tensor row_of(const Ids& text, int64_t begin, int64_t end) {
    return Tensor::from<int32_t>({text.begin() + begin, text.begin() + end}, {1, end - begin});
  }

  const LanguageModel& model_;
  KvCache* cache_;  // or null
  const SamplingOptions& options_;
  std::vector<Ids> texts_;
  Ids next_;  // the token that the step has drawn for each text
  int step_ = 0;
  Tensor offsets_;  // that suppress tokens
  detail::DecodingStep decoding_;
};

}  // namespace

std::vector<Ids> generate_batch(const LanguageModel& model, const std::vector<Ids>& prompts,
                                const SamplingOptions& options) {
  check(prompts, options);
  if (prompts.empty()) return {};
  std::optional<KvCache> cache = make_cache(model, prompts, options.tokens);
  return Generation(model, cache ? &*cache : nullptr, prompts, options).run();
}

Ids generate(const LanguageModel& model, const Ids& prompt, const SamplingOptions& options, KvCache& cache) {
  check({prompt}, options);
  require(cache.length(0) < std::ssize(prompt), "generate: the cache has ", cache.length(0),
          " tokens, but may have only a part of the prompt's ", prompt.size());
  require(cache.options().capacity <= model.context(), "generate: the cache has room for ",
          cache.options().capacity, " tokens, but the model's context is ", model.context());
  return Generation(model, &cache, {prompt}, options).run().front();
}

Ids generate(const LanguageModel& model, const Ids& prompt, const SamplingOptions& options) {
  return generate_batch(model, {prompt}, options).front();
}

}  // namespace ft
