// Which files of a Hugging Face folder belong to its model. A README, a licence or a .git folder does not.
#pragma once

#include <vector>

#include "flashtape/core/files/files.h"

namespace ft::detail {

constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";

// Its weights in any format, with their configs; and the same with its tokenizer's files too.
std::vector<Path> weight_and_config_files(const Path& folder);
std::vector<Path> all_model_files(const Path& folder);

// The files that hold the weights which transformers would load.
std::vector<Path> safetensors_files(const Path& folder);

// Says what `path` is, if it is something that people take for a model's folder.
[[noreturn]] void refuse_as_model(const Path& path);

bool has_tokenizer_files(const Path& folder);

}  // namespace ft::detail
