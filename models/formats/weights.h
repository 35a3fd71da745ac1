// What every format of a model's weights needs.
#pragma once

#include <cmath>

#include "flashtape/core/files/safetensors.h"
#include "flashtape/models/formats/saved_model.h"

namespace ft::detail {

inline GptConfig with_options(GptConfig config, const LoadOptions& options) {
  config.attention = options.attention;
  if (config.position_kind() != PositionKind::learned)
    config.context = std::max(config.context, options.context);
  return config;
}

// A model to load weights into. If they would not fit, it says how much they need before it takes any memory.
inline Gpt blank_that_fits(const GptConfig& config, const LoadOptions& options) {
  const size_t needed = dry_run() ? 0 : [&] {
    const memory::DryRun dry_run;
    const Gpt model = Gpt::blank(config, options.device, options.dtype, options.frozen);
    return memory::usage(options.device).live;
  }();
  if (const size_t limit = memory::limit(options.device); needed > limit)
    throw OutOfMemory(join("out of memory on ", options.device, ": the model's weights alone need ",
                           memory::format_bytes(needed), " in ", options.dtype, ", and the limit is ",
                           memory::format_bytes(limit)));
  return Gpt::blank(config, options.device, options.dtype, options.frozen);
}

// The values in this dtype, for an export. Throws if one is not finite, or would not be.
inline Tensor narrowed(const std::string& name, const Tensor& values, DType dtype) {
  const float largest = dtype == DType::f16 ? 65520 : dtype == DType::bf16 ? 3.39e38F : INFINITY;
  for (const float value : values.to_vector()) {
    if (std::abs(value) < largest) continue;
    require(std::isfinite(value), "'", name, "' holds ", value, ", so the model is damaged or has diverged");
    fail("'", name, "' holds ", value, ", which is too large for ", dtype, "; use ",
         dtype == DType::f16 ? "bf16 or f32" : "f32");
  }
  return values.to(dtype);
}

// Refuses a config that promises more than its files hold, before that much is allocated.
inline void require_enough_weights(const GptConfig& config, const std::vector<SafetensorsFile>& files) {
  int64_t elements = 0;
  for (const SafetensorsFile& file : files) {
    for (const auto& [name, entry] : file.entries())
      elements += name.starts_with(kOptimizerPrefix) ? 0 : entry.shape.numel();
  }
  const GptConfig c = config.resolved();
  const int64_t rows = c.vocab + (c.position_kind() == PositionKind::learned ? c.context : 0) +
                       int64_t{c.layers} * (2 * c.hidden + c.heads * (c.head_size + c.value_head_size()));
  require(rows * c.width <= elements, "its config needs over ", rows * c.width, " weights, but it has ",
          elements);
}

}  // namespace ft::detail
