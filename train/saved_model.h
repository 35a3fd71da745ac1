// A model on disk is a folder with one file, model.safetensors: the master weights, and in its metadata the
// format's version, the sizes and the tokenizer. One file can be replaced atomically.
#pragma once

#include <filesystem>

#include "flashtape/models/gpt.h"
#include "flashtape/train/tokenizer.h"

namespace ft {

struct SavedModel {
  Gpt model;
  Tokenizer tokenizer;
};

struct LoadOptions {
  Device device = Device::cpu;
  DType dtype = DType::f32;
  Backend attention = Backend::fused;
};

// Makes the folder if needed, and replaces any model in it.
void save_model(const std::filesystem::path& folder, const Gpt& model, const Tokenizer& tokenizer);
SavedModel load_model(const std::filesystem::path& folder, const LoadOptions& options = {});
bool holds_model(const std::filesystem::path& folder);

}  // namespace ft
