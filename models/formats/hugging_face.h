// The folders of Hugging Face's transformers: config.json, and weights in safetensors. The families are
// GPT-2, Llama, Mistral, Qwen2, Qwen3 and Gemma 3.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "flashtape/models/gpt.h"

namespace ft {

struct LoadOptions {
  Device device = Device::cpu;
  DType dtype = DType::f32;
  Backend attention = Backend::fused;
  double dropout = 0;  // for further training
  Recompute recompute = Recompute::none;
  bool with_tokenizer = true;  // for load_model: false leaves a tokenizer.json unread
  int context = 0;      // lengthens a shorter context to this, unless the model's positions are learned
  bool frozen = false;  // for a GPT that will not train: in 16 bits, it then takes a third of the memory
  // These two are for load_language_model, where the folder holds an adapter. By default, it is merged into
  // the base model that it names.
  bool keep_adapter = false;  // attaches it instead, to train it further or to export it alone
  std::string base{};         // the path or hub name of that base model, if it has moved
};

// From the text of a config.json. What the model would not compute as transformers does is refused by name.
GptConfig parse_hugging_face_config(std::string_view text);

// The weights may be in one file or in shards, and in any floating dtype.
Gpt read_hugging_face(const std::filesystem::path& folder, const LoadOptions& options = {});

// Writes config.json and the master weights, and removes those of an earlier model: all of that, or nothing.
// A GPT-2 without biases gets zeros for them.
void write_hugging_face(const std::filesystem::path& folder, const Gpt& model,
                        std::optional<int32_t> end_of_text = {});

}  // namespace ft
