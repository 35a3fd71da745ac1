// Text generation: samples tokens from a language model, for one prompt or for a batch of prompts.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "flashtape/models/model.h"

namespace ft {

struct SamplingOptions {
  int tokens = 200;          // the maximum number of new tokens in each sequence
  double temperature = 0.8;  // 0 is greedy decoding
  int top_k = 0;             // samples from the k likeliest tokens; 0 is off
  double top_p = 1;          // then keeps the fewest of those that hold this share of their probability
  uint64_t seed = 0;
  std::vector<int32_t> stop_tokens{};  // each ends a sequence, and is left out of it
  std::optional<int> vocab{};          // samples only ids below this, for a smaller tokenizer
  std::function<void(int sequence, int32_t id)> on_token{};  // called with each token as it is sampled
  double min_p = 0;  // samples only tokens whose probability is at least min_p times the largest
  // Divides the positive logits, and multiplies the negative ones, of the tokens that the sequence already
  // has, prompt included.
  double repetition_penalty = 1;
  std::function<bool(int sequence)> should_stop{};  // called after each token; true ends that sequence
  // On the GPU, replays the decoding step as a CUDA graph, so the model must read no value on the host.
  bool graph = true;
  // Tokens that are never sampled, and tokens that are not sampled as the first new one.
  std::vector<int32_t> suppressed_tokens{}, suppressed_first_tokens{};
};

// Returns the new tokens that follow `prompt`, which must not be empty. With the KV cache, each step
// processes one token until the model's context is full. From then on, each step processes the last `context`
// tokens again.
std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options = {});

// Generates with a cache of your own. Its sequence 0 must be empty, or hold a prefix of the prompt that
// leaves out at least the last token. Afterwards it holds the prompt and the result, except perhaps the last
// token.
std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options, KvCache& cache);

// Generates for several prompts of any lengths at once. Identical prompts are processed once, and share their
// pages of the KV cache.
std::vector<std::vector<int32_t>> generate_batch(const LanguageModel& model,
                                                 const std::vector<std::vector<int32_t>>& prompts,
                                                 const SamplingOptions& options = {});

}  // namespace ft
