#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "flashtape/core/tensor.h"

namespace ft {

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata{};
};

// Reads every tensor onto the CPU. I64 is narrowed to i32, and refused if a value does not fit.
// A file that breaks the format, or whose header is over 100 MB, gets an error that names it.
Safetensors read_safetensors(const std::filesystem::path& path);

// The file appears whole or not at all; an earlier one stays until then.
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace ft
