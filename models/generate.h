#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "flashtape/models/gpt.h"

namespace ft {

struct SamplingOptions {
  int tokens = 200;
  double temperature = 0.8;  // 0 always takes the likeliest token
  int top_k = 0;             // draws among this many of the likeliest; 0 is all
  double top_p = 1;          // and among the fewest of those that have this much of their probability
  uint64_t seed = 0;
  std::optional<int32_t> stop_token{};  // ends a sequence, and is left out of it
  std::optional<int> vocab{};           // draws only ids under this, for a tokenizer smaller than its model
  std::function<void(int sequence, int32_t id)> on_token{};  // called with each token as it is drawn
  double min_p = 0;  // draws only tokens with at least this share of the likeliest one's probability
  // Divides the positive logits, and multiplies the negative ones, of the tokens that the text already has.
  double repetition_penalty = 1;
  std::vector<int32_t> stop_tokens{};               // more tokens like stop_token
  std::function<bool(int sequence)> should_stop{};  // asked after each on_token
  // On the GPU, replays the step as a CUDA graph, so the model must read no value on the host.
  bool graph = true;
};

// The tokens that follow `prompt`. A KV cache makes each cost one token's work until the context is full;
// from then on the window slides, and the model reads its last `context` tokens anew each time.
std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options = {});

// The same with a cache of your own, whose sequence 0 is empty or holds a start of the prompt, short of its
// last token. Afterwards it holds the prompt and the result, but perhaps for the last token.
std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options, KvCache& cache);

// The same for several prompts of any lengths at once. Equal prompts are read once, and share their pages.
std::vector<std::vector<int32_t>> generate_batch(const LanguageModel& model,
                                                 const std::vector<std::vector<int32_t>>& prompts,
                                                 const SamplingOptions& options = {});

}  // namespace ft
