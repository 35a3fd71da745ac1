// What every format of a model's weights needs.
#pragma once

#include "flashtape/models/gpt.h"

namespace ft::detail {

// A tensor shaped like the parameter `name`, less the rows that pad the vocabulary.
inline Tensor without_padding(const GptConfig& config, const std::string& name, const Tensor& tensor) {
  return name == "tokens.weight" || name == "head.weight" ? tensor.slice(0, 0, config.vocab) : tensor;
}

// Refuses a config that promises more than its files hold, before that much is allocated.
inline void require_enough_weights(const GptConfig& config, int64_t elements) {
  const GptConfig c = config.resolved();
  const int64_t rows = c.vocab + (c.form == Form::gpt2 ? c.context : 0) +
                       int64_t{c.layers} * 2 * (c.hidden + c.heads * c.head_size);
  require(rows * c.width <= elements, "its config needs over ", rows * c.width, " weights, but it has ",
          elements);
}

}  // namespace ft::detail
