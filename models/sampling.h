// How tokens are drawn from a model's logits. The steps come in transformers' order: the repetition penalty,
// the temperature, top-k, top-p and min-p.
#pragma once

#include <span>

#include "flashtape/models/generate.h"

namespace ft::detail {

// Throws if a value means nothing.
void check_sampling(const SamplingOptions& options);

struct Draw {
  const SamplingOptions& options;
  std::span<const int32_t> text;  // the tokens so far
  double uniform;                 // a random number in [0, 1)
  bool is_first = false;          // whether the text is only the prompt

  // These follow from the options, for a row of `width` logits.
  int vocab(int64_t width) const {
    return static_cast<int>(std::min<int64_t>(width, options.vocab.value_or(INT32_MAX)));
  }
  std::vector<int32_t> suppressed(int64_t width) const;
  float inverse_temperature() const;
  bool sorts() const { return options.temperature > 0 && (options.top_k > 0 || options.top_p < 1); }
};

constexpr float kSuppressedLogit = -1e30F;  // It is finite, since any other counts as the model's fault.

struct Drawn {
  int32_t id;  // -1 if a logit is not finite
  float log_probability;
};

// A token for each row of `logits` [B, vocab], drawn on their device. Both devices draw the same token unless
// rounding decides.
std::vector<Drawn> draw_tokens(const Tensor& logits, std::span<const Draw> draws);

struct DrawOnGpu {
  const Tensor& logits;  // [B, vocab], with contiguous rows
  std::span<const Draw> draws;
  const Tensor& results;  // i32 [B, 2], which holds a Drawn for each row

  void cuda() const;
};

}  // namespace ft::detail
