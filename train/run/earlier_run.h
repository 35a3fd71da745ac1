// What a model keeps of the run that trained it, so that later commands go on in the same way.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/train/run/model_file.h"
#include "flashtape/train/run/settings.h"

namespace ft::detail {

// The settings of a run that its model keeps, as JSON for CompanionFiles::set_recipe. They name no file.
std::string recipe_to_keep(const Settings& resolved);

struct Inheritance {
  bool has_happened = false;
  // For the new run's model to keep. It lacks what the run goes on to choose for its own data.
  std::string recipe;
};
// Fills the settings that are unset from the recipe of the model in `folder`. It does not if they ask for
// LoRA, for another preset or optimiser, or give an optimiser and its rate in place of a preset.
Inheritance inherit_recipe(Settings& settings, const Path& folder, bool for_chats);

// Format versions 1 and 2 may have a run's recipe and its plain chat format only among the run's settings.
// This gives them to the model that was loaded from this file in this folder.
void add_what_the_run_knows(SavedLanguageModel& saved, const SafetensorsFile& file, const Path& folder);

// A checksum of samples from all over the weights in a folder or a file.
std::string checksum_of_model(const Path& path);

}  // namespace ft::detail
