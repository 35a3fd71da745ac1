// What every format of a model's weights needs.
#pragma once

#include <cmath>

#include "flashtape/models/formats/hugging_face.h"

namespace ft::detail {

inline GptConfig with_options(GptConfig config, const LoadOptions& options) {
  config.attention = options.attention;
  config.dropout = options.dropout;
  config.recompute = options.recompute;
  if (config.position_kind() != PositionKind::learned)
    config.context = std::max(config.context, options.context);
  return config;
}

// The values in this dtype. Throws if one is too large for f16.
inline Tensor narrowed(const std::string& name, const Tensor& values, DType dtype) {
  if (dtype != DType::f16) return values.to(dtype);
  for (const float value : values.to_vector())
    require(!(std::abs(value) >= 65520), "'", name, "' holds ", value,
            ", which is too large for f16; use bf16 or f32");
  return values.to(dtype);
}

// Refuses a config that promises more than its files hold, before that much is allocated.
inline void require_enough_weights(const GptConfig& config, int64_t elements) {
  const GptConfig c = config.resolved();
  const int64_t rows = c.vocab + (c.position_kind() == PositionKind::learned ? c.context : 0) +
                       int64_t{c.layers} * 2 * (c.hidden + c.heads * c.head_size);
  require(rows * c.width <= elements, "its config needs over ", rows * c.width, " weights, but it has ",
          elements);
}

}  // namespace ft::detail
