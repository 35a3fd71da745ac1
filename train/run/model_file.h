// The parts of model.safetensors that saved models and a run's checkpoints share.
#pragma once

#include "flashtape/core/files/safetensors.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/train/run/saved_model.h"

namespace ft::detail {

constexpr const char* kVersionKey = "flashtape.version";
// Only a run's checkpoint has these two.
constexpr const char* kSettingsKey = "flashtape.settings";
constexpr const char* kProgressKey = "flashtape.progress";

Safetensors contents_of(const SavedLanguageModel& saved);
Safetensors contents_of(const Model& model);  // for a model that only its program can make
// These are the reverse, for a file in `folder`. Their errors do not name the file.
SavedLanguageModel restore(const SafetensorsFile& file, const Path& folder, const LoadOptions& options);
void restore_into(const Model& model, const SafetensorsFile& file);
CompanionFiles companions_in(const SafetensorsFile& file);

// Throws unless the model has a row for each of the tokenizer's tokens.
void require_fit(const LanguageModel& model, const std::optional<Tokenizer>& tokenizer);
// The folder's model.safetensors, if Flashtape wrote it in its own format.
std::optional<SafetensorsFile> own_file_in(const Path& folder);
// A model may be named by its model.safetensors too.
Path folder_of_model(const Path& path);

// Throws `otherwise` if the model is not a Gpt.
SavedModel as_gpt(const SavedLanguageModel& saved,
                  std::string_view otherwise = "this needs a Gpt, and the model is none");

}  // namespace ft::detail
