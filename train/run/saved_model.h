// A saved model is a folder with one file, model.safetensors: the master weights, and in its metadata the
// format's version, the config, the tokenizer, the companion files and a checksum. One file can be replaced
// atomically.
#pragma once

#include <filesystem>

#include "flashtape/models/formats/companion_files.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {

struct SavedModel {
  Gpt model;
  std::optional<Tokenizer> tokenizer{};  // a model that was trained on token files may have none
  CompanionFiles companions{};           // of a model that came from a Hugging Face folder
};

// The same for a model of any preset: a Gpt or a Speedrun.
struct SavedLanguageModel {
  std::shared_ptr<const LanguageModel> model;
  std::optional<Tokenizer> tokenizer{};
  CompanionFiles companions{};

  bool is_gpt() const { return dynamic_cast<const Gpt*>(model.get()) != nullptr; }
  const GptConfig& config() const;
};

// Makes the folder if needed, and replaces any model in it.
void save_model(const std::filesystem::path& folder, const SavedModel& saved);
void save_language_model(const std::filesystem::path& folder, const SavedLanguageModel& saved);
// From a folder that one of those or a run wrote, or from a Hugging Face folder. The first takes only a Gpt.
SavedModel load_model(const std::filesystem::path& folder, const LoadOptions& options = {});
SavedLanguageModel load_language_model(const std::filesystem::path& folder, const LoadOptions& options = {});
// From a tokenizer.json, or from either kind of folder.
Tokenizer load_tokenizer(const std::filesystem::path& path);
bool holds_model(const std::filesystem::path& folder);

// Writes a folder that transformers loads, with the tokenizer and the companion files. It replaces all files
// of an earlier model and its tokenizer, or on an error none of them. It leaves other files alone, and
// refuses the folder of a run.
void export_model(const std::filesystem::path& folder, const SavedModel& saved, DType weights = DType::f32);

}  // namespace ft
