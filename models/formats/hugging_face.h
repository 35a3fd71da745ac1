// Reads and writes the model folders of Hugging Face's transformers: config.json, and weights in safetensors.
// The supported families are GPT-2, Llama, Mistral, Qwen2, Qwen3 and Gemma 3.
#pragma once

#include "flashtape/models/formats/model_file.h"

namespace ft::detail {

// Parses the text of a config.json. Throws, naming the setting, if Flashtape would not compute the same
// results as transformers.
GptConfig parse_hugging_face_config(std::string_view text);

// The weights may be in one file or in shards, and in any floating dtype.
OpenedModel open_hugging_face(const Path& folder, const LoadOptions& options, Weights weights);

// Writes config.json and the master weights, as part of the caller's Transaction. A GPT-2 without biases gets
// biases of zero. The token ids of the companions' config.json win over the two that are given.
void write_weights_and_config(const Path& folder, const Gpt& model, const CompanionFiles& companions,
                              std::optional<int32_t> start_token, std::optional<int32_t> end_token,
                              DType dtype);

}  // namespace ft::detail
