// Exports a model as one GGUF file, which llama.cpp and the programs built on it run.
#pragma once

#include "flashtape/models/formats/companion_files.h"

namespace ft {

// How the matrices are stored. Vectors stay in f32.
enum class GgufWeights : uint8_t {
  f32,
  bf16,
  f16,
  q8_0,  // blocks of 32 eight-bit integers, each with an f16 scale
};

// The file appears whole or not at all. A model or a tokenizer that llama.cpp would run differently is
// refused with the reason. Returns notes for people, on what had to be stored otherwise than asked.
std::vector<std::string> write_gguf(const std::filesystem::path& file, const Gpt& model,
                                    const Tokenizer& tokenizer, const CompanionFiles& companions = {},
                                    GgufWeights weights = GgufWeights::f32);

}  // namespace ft
