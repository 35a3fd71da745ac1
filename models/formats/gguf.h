// Exports a model as one GGUF file, which llama.cpp and the programs built on it run.
#pragma once

#include "flashtape/models/formats/companion_files.h"
#include "flashtape/models/gpt.h"

namespace ft {

// How the matrices are stored. Vectors stay in f32.
enum class GgufWeights : uint8_t {
  f32,
  bf16,
  f16,
  q8_0,  // blocks of 32 eight-bit integers, each with an f16 scale
};

// Writes the file atomically. Throws, with the reason, for a model or a tokenizer that llama.cpp would run
// differently. Returns notes for the user about anything that could not be stored as requested.
std::vector<std::string> write_gguf(const std::filesystem::path& file, const Gpt& model,
                                    const Tokenizer& tokenizer, const CompanionFiles& companions = {},
                                    GgufWeights weights = GgufWeights::f32);

// Returns the text of a Modelfile to lie beside that file, which gives Ollama the model's chat format and its
// sampling options. It is empty if the model has no template, or one whose markup differs from turn to turn.
std::string ollama_modelfile(const std::filesystem::path& file, const Tokenizer& tokenizer,
                             const CompanionFiles& companions);

}  // namespace ft
