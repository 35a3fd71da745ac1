// Reads and writes the model folders of Hugging Face's transformers: config.json, and weights in safetensors.
// The supported families are GPT-2, Llama, Mistral, Qwen2, Qwen3 and Gemma 3.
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
  bool with_tokenizer = true;  // whether load_model also reads the folder's tokenizer.json
  int context = 0;      // extends a shorter context to this length, unless the model has learned positions
  bool frozen = false;  // loads a GPT without master weights, which in 16 bits needs a third of the memory
  // The next two apply when load_language_model finds a LoRA adapter in the folder. By default, the adapter
  // is merged into the base model that it names. keep_adapter attaches it instead, to train it further or to
  // export it alone.
  bool keep_adapter = false;
  std::string base{};  // the path or hub name of the base model, if it has moved
};

// Parses the text of a config.json. Throws, naming the setting, if Flashtape would not compute the same
// results as transformers.
GptConfig parse_hugging_face_config(std::string_view text);

// The weights may be in one file or in shards, and in any floating dtype.
Gpt read_hugging_face(const std::filesystem::path& folder, const LoadOptions& options = {});

// Writes config.json and the master weights, and removes those of any earlier model, in one atomic change. A
// GPT-2 without biases is written with biases of zero. `end_of_text` becomes the config's BOS and EOS id.
void write_hugging_face(const std::filesystem::path& folder, const Gpt& model,
                        std::optional<int32_t> end_of_text = {});

}  // namespace ft
