// Text generation. Generator is the engine, which serves many requests at once, and generate() and
// generate_batch() are short ways to use it.
#pragma once

#include <functional>
#include <memory>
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

// What a request has generated.
struct Generation {
  enum class Finish : uint8_t {
    stop,    // at a stop token, or as should_stop asked
    length,  // at SamplingOptions::tokens
    cancelled,
  };

  int64_t request = 0;  // as Generator::add returned it
  std::vector<int32_t> ids{};
  std::optional<int32_t> stop_token{};  // if one ended it
  // Of each id, and then of any stop token. They are the model's own, before the temperature and all filters.
  std::vector<float> log_probabilities{};
  Finish finish = Finish::length;
  int cached_tokens = 0;  // how much of the prompt did not have to be read again
};

struct GeneratorOptions {
  int batch = 0;  // the most requests that run at once; 0 means 1,024 on the GPU and 64 on the CPU
  // The KV cache grows as the requests need it, up to this size and to two thirds of the free memory. But it
  // always grows enough for one request.
  size_t cache_bytes = SIZE_MAX;
  // When the last request ends, keeps its text in the cache, for a next prompt that starts with some of it.
  // The model's weights must not change in between.
  bool keeps_last_text = false;
};

// Requests start in the order in which they were added, as soon as the cache has room for their prompts and
// all of their new tokens. Their prompts are packed into shared passes. A prompt that is added several times
// in a row is read once, and those requests share its pages. If a pass runs out of memory, smaller ones are
// tried. Once a text has outgrown the model's context, each step reads its last `context` tokens again. So
// does every step of a model that has no KV cache.
class Generator {
 public:
  // The model must outlive it.
  explicit Generator(const LanguageModel& model, const GeneratorOptions& options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  // Returns the request's number, which counts from 0. Its random numbers depend only on options.seed and on
  // `sequence`, which is also what the options' two functions are called with. Those must not call the
  // generator.
  int64_t add(std::vector<int32_t> prompt, SamplingOptions options = {}, int sequence = 0);
  // Runs one pass of the model, which reads some prompts or gives each running request a token. Returns the
  // requests that have ended. If it throws, no request is lost.
  std::vector<Generation> step();
  // Ends a request now, and returns what it has so far; or nothing, if step() has returned it already.
  std::optional<Generation> cancel(int64_t request);
  // The number of requests that step() is still to return.
  int64_t pending() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Returns the new tokens that follow `prompt`, which must not be empty.
std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options = {});

// The same for several prompts of any lengths, whose indices are their `sequence`. Identical prompts are read
// once.
std::vector<std::vector<int32_t>> generate_batch(const LanguageModel& model,
                                                 const std::vector<std::vector<int32_t>>& prompts,
                                                 const SamplingOptions& options = {});

}  // namespace ft
