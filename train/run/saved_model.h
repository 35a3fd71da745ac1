// Saves, loads and exports models. A saved model is a folder with one file, model.safetensors, so that it can
// be replaced atomically. The file holds the master weights, and in its metadata the format's version, the
// config, the tokenizer, the companion files and a checksum. A model with a LoRA adapter is saved as the
// adapter's weights and the identity of its base model, which the subfolder lora-base holds or points to.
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
  CompanionFiles companions{};           // kept from the Hugging Face folder that the model came from
};

// Identifies the model that a LoRA adapter was trained on.
struct BaseModel {
  std::string name{};  // its name on the hub, or the last part of its path
  std::filesystem::path folder{};
  uint32_t checksum = 0;  // of its weights
};

struct AttachedAdapter {
  LoraAdapter adapter;  // without its weights, which are in the model
  BaseModel base;
};

// Like SavedModel, for a model of any preset: a Gpt or a Speedrun.
struct SavedLanguageModel {
  std::shared_ptr<const LanguageModel> model;
  std::optional<Tokenizer> tokenizer{};
  CompanionFiles companions{};
  std::optional<AttachedAdapter> adapter{};

  bool is_gpt() const { return dynamic_cast<const Gpt*>(model.get()) != nullptr; }
  const GptConfig& config() const;
};

// These create the folder if needed, and replace any model in it.
void save_model(const std::filesystem::path& folder, const SavedModel& saved);
void save_language_model(const std::filesystem::path& folder, const SavedLanguageModel& saved);
// These load a folder that the functions above or a Run wrote, or a Hugging Face folder, which may hold a
// PEFT adapter. load_model throws unless the model is a Gpt.
SavedModel load_model(const std::filesystem::path& folder, const LoadOptions& options = {});
SavedLanguageModel load_language_model(const std::filesystem::path& path, const LoadOptions& options = {});
// Loads only the config of a Gpt. For an adapter, it returns the base model's config.
GptConfig load_config(const std::filesystem::path& path, const LoadOptions& options = {});
// Loads a tokenizer.json, or the tokenizer of a saved model or a Hugging Face folder.
Tokenizer load_tokenizer(const std::filesystem::path& path);
bool holds_model(const std::filesystem::path& folder);

// Writes a folder that transformers can load, with the tokenizer and the companion files. It replaces all
// files of an earlier model and its tokenizer, or on an error none of them, and leaves other files alone.
// Throws if the folder is a run's.
void export_model(const std::filesystem::path& folder, const SavedModel& saved, DType weights = DType::f32);
// Like export_model, but writes only the model's attached adapter, as a folder that PEFT can load.
void export_adapter(const std::filesystem::path& folder, const SavedLanguageModel& saved,
                    DType weights = DType::f32);

}  // namespace ft
