// Which view of a GPT's parameters each tensor of transformers and of llama.cpp is.
#pragma once

#include "flashtape/core/files/safetensors.h"
#include "flashtape/models/formats/family.h"

namespace ft::detail {

struct NamedWeight {
  Tensor as_stored() const { return transposed_in_hugging_face ? view.transpose(0, 1) : view; }
  // Fills the view from a tensor that transformers wrote.
  void read(const SafetensorsFile& file, const std::string& name, const Family& family) const;

  std::string hugging_face, gguf;
  Tensor view;  // of the master copy, with a linear layer as [out, in]
  bool is_norm = false;
  bool transposed_in_hugging_face = false;
};

// A GPT-2 gets zeros for the biases that it lacks.
std::vector<NamedWeight> list_weights(const Gpt& model, const Family& family);

}  // namespace ft::detail
