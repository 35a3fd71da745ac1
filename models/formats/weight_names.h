// Which view of a GPT's parameters each tensor of transformers and of llama.cpp is.
#pragma once

#include "flashtape/models/formats/family.h"

namespace ft::detail {

struct NamedWeight {
  std::string hugging_face, gguf;
  Tensor view;  // of the master copy, with a linear layer as [out, in]
  bool is_norm = false;
  bool transposed_in_hugging_face = false;
};

// A GPT-2 gets zeros for the biases that it lacks.
std::vector<NamedWeight> list_weights(const Gpt& model, const Family& family);

}  // namespace ft::detail
