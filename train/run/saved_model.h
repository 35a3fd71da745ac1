// A saved model is a folder with one file, model.safetensors: the master weights, and in its metadata the
// format's version, the config, the tokenizer, the companion files and a checksum. One file can be replaced
// atomically. A model with an adapter is saved as that adapter's weights and the identity of its base.
#pragma once

#include <filesystem>

#include "flashtape/models/formats/companion_files.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/lora.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {

struct SavedModel {
  Gpt model;
  std::optional<Tokenizer> tokenizer{};  // a model that was trained on token files may have none
  CompanionFiles companions{};           // of a model that came from a Hugging Face folder
};

struct BaseModel {
  std::string name{};  // its name on the hub, or its path
  std::filesystem::path folder{};
  uint32_t checksum = 0;  // of its weights
};

struct AttachedAdapter {
  LoraAdapter adapter;  // without its weights, which are in the model
  BaseModel base;
};

// The same for a model of any preset: a Gpt or a Speedrun.
struct SavedLanguageModel {
  std::shared_ptr<const LanguageModel> model;
  std::optional<Tokenizer> tokenizer{};
  CompanionFiles companions{};
  std::optional<AttachedAdapter> adapter{};

  bool is_gpt() const { return dynamic_cast<const Gpt*>(model.get()) != nullptr; }
  const GptConfig& config() const;
};

// Makes the folder if needed, and replaces any model in it.
void save_model(const std::filesystem::path& folder, const SavedModel& saved);
void save_language_model(const std::filesystem::path& folder, const SavedLanguageModel& saved);
// From a folder that one of those or a run wrote, or from a Hugging Face folder, which may hold a PEFT
// adapter. The first takes only a Gpt.
SavedModel load_model(const std::filesystem::path& folder, const LoadOptions& options = {});
SavedLanguageModel load_language_model(const std::filesystem::path& path, const LoadOptions& options = {});
// The config alone, of a Gpt. That of an adapter is its base's.
GptConfig load_config(const std::filesystem::path& path, const LoadOptions& options = {});
// From a tokenizer.json, or from either kind of folder.
Tokenizer load_tokenizer(const std::filesystem::path& path);
bool holds_model(const std::filesystem::path& folder);

// Writes a folder that transformers loads, with the tokenizer and the companion files. It replaces all files
// of an earlier model and its tokenizer, or on an error none of them. It leaves other files alone, and
// refuses the folder of a run.
void export_model(const std::filesystem::path& folder, const SavedModel& saved, DType weights = DType::f32);
// The same for a folder that PEFT loads, with only the model's attached adapter.
void export_adapter(const std::filesystem::path& folder, const SavedLanguageModel& saved,
                    DType weights = DType::f32);

}  // namespace ft
