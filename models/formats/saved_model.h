// Saves, loads and exports models. A saved model is a folder with one file, model.safetensors, so that it can
// be replaced atomically. The file holds the master weights, and in its metadata the format's version, the
// config, the tokenizer, the companion files and a checksum. A model with a LoRA adapter is saved as the
// adapter's weights and the identity of its base model, which the subfolder lora-base holds or points to.
#pragma once

#include <filesystem>

#include "flashtape/models/formats/companion_files.h"
#include "flashtape/models/gpt.h"
#include "flashtape/models/lora.h"

namespace ft {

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

// A language model with all that it takes to use it.
struct SavedLanguageModel {
  std::shared_ptr<LanguageModel> model{};
  std::optional<Tokenizer> tokenizer{};  // a model that was trained on token files may have none
  CompanionFiles companions{};           // its chat template, its generation settings and its recipe
  std::optional<AttachedAdapter> adapter{};
};

// The same for a model that is known to be a Gpt.
struct SavedModel {
  Gpt model;
  std::optional<Tokenizer> tokenizer{};
  CompanionFiles companions{};
};

struct LoadOptions {
  Device device = Device::cpu;
  DType dtype = DType::f32;
  Backend attention = Backend::fused;
  bool with_tokenizer = true;  // whether a Hugging Face folder's tokenizer is read
  int context = 0;      // extends a shorter context to this length, unless the model has learned positions
  bool frozen = false;  // loads a GPT without master weights, which in 16 bits needs a third of the memory
  // The next two apply to a folder that holds a LoRA adapter. By default, the adapter is merged into the base
  // model that it names. keep_adapter attaches it instead, to train it further or to export it alone.
  bool keep_adapter = false;
  std::string base{};  // the path or hub name of the base model, if it has moved
  // Makes a model of your own, as Task::model does, into which the weights are then loaded.
  std::function<std::shared_ptr<Model>(const ModelSetup&)> make{};
};

// These create the folder if needed, and replace any model in it.
void save_language_model(const std::filesystem::path& folder, const SavedLanguageModel& saved);
void save_model(const std::filesystem::path& folder, const SavedModel& saved);
// These load a folder that the functions above or a Run wrote, or a Hugging Face folder, which may hold a
// PEFT adapter. load_model throws unless the model is a Gpt.
SavedLanguageModel load_language_model(const std::filesystem::path& path, const LoadOptions& options = {});
SavedModel load_model(const std::filesystem::path& folder, const LoadOptions& options = {});
// Loads only the config of a Gpt, for which a Hugging Face folder needs no weights.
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
