// How one token is drawn from a model's logits.
#pragma once

#include "flashtape/models/generate.h"

namespace ft::detail {

// Throws if a value means nothing.
void check_sampling(const SamplingOptions& options);

// `text` is the tokens so far, and `uniform` a random number in [0, 1).
int32_t draw_token(std::vector<double> logits, const std::vector<int32_t>& text,
                   const SamplingOptions& options, double uniform);

}  // namespace ft::detail
