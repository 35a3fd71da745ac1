#pragma once

#include <functional>
#include <vector>

#include "flashtape/models/gpt.h"

namespace ft {

struct SamplingOptions {
  int tokens = 200;
  double temperature = 0.8;  // 0 always takes the likeliest token
  uint64_t seed = 0;
  std::function<void(int32_t)> on_token{};  // called with each token as it is drawn
};

// The tokens that follow `prompt`. The model sees the last `context` tokens, so the window slides.
std::vector<int32_t> generate(const Gpt& model, const std::vector<int32_t>& prompt,
                              const SamplingOptions& options = {});

}  // namespace ft
