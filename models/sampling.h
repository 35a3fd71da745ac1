// How tokens are drawn from a model's logits. The steps come in transformers' order: the repetition penalty,
// the temperature, top-k, top-p and min-p.
#pragma once

#include <span>

#include "flashtape/models/generate.h"

namespace ft::detail {

// Throws if a value means nothing.
void check_sampling(const SamplingOptions& options);

struct Draw {
  std::span<const int32_t> text;  // the tokens so far
  double uniform;                 // a random number in [0, 1)
};

// A token for each row of `logits` [B, vocab], drawn on their device. The CPU works in f64 and the GPU in
// f32, and they draw the same token unless rounding decides.
std::vector<int32_t> draw_tokens(const Tensor& logits, std::span<const Draw> draws,
                                 const SamplingOptions& options);

struct DrawOnGpu {
  const Tensor& logits;  // f32 [B, vocab], contiguous
  std::span<const Draw> draws;
  const SamplingOptions& options;
  const Tensor& ids;  // i32 [B]. A row whose logits are not all finite gets -1.

  void cuda() const;
};

}  // namespace ft::detail
