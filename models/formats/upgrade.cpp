// What the files of earlier releases lack, and where it comes from.
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/formats/model_chat_format.h"
#include "flashtape/models/formats/model_file.h"

namespace ft::detail {
namespace {

// A checkpoint has the settings of its run, and the model in best/ lies beside them. Without them, a model is
// still whole, so this returns an empty object for any fault.
Json settings_of_run(const Metadata& metadata, const Path& folder) try {
  const Path above = folder / "..";
  const Json settings = metadata.contains(kSettingsKey) ? parse_json(metadata.at(kSettingsKey))
                        : run_holds(above, folder) && has_files_of_a_run(above)
                            ? parse_json(read_small_file(above / kRunConfig))
                            : Json();
  return settings.is_object() ? settings : Json::object();
} catch (const Error&) {
  return Json::object();
}

// A run's recipe, and its plain chat format, were only among its settings.
void complete_companions(Metadata& metadata, const Json& settings) {
  SavedLanguageModel saved{.companions = companions_in(metadata)};
  if (!settings.contains("lora") && saved.companions.recipe().empty())
    saved.companions.set_recipe(to_text(recipe_to_keep(settings)));
  if (member(settings, "chat_format") == "plain" && metadata.contains(kTokenizerKey)) {
    saved.tokenizer = Tokenizer::from_json(metadata.at(kTokenizerKey));
    saved.companions.set_chat_template(choose_chat_format("plain", saved).jinja());
  }
  for (const auto& [name, text] : saved.companions.texts) metadata[kCompanionPrefix + name] = text;
}

}  // namespace

Metadata upgraded(Metadata metadata, const Path& folder) {
  require(metadata.contains(kVersionKey), "it was not saved by Flashtape");
  const std::string version = std::exchange(metadata.at(kVersionKey), kVersion);
  require(version == "1" || version == kVersion, "its format is version ", version,
          ", and this Flashtape reads versions up to ", kVersion);
  Json settings = settings_of_run(metadata, folder);
  if (settings.empty()) return metadata;
  const bool is_built_in = !metadata.contains(kDescriptionKey);
  if (is_built_in) complete_companions(metadata, settings);
  if (!metadata.contains(kSettingsKey) || !metadata.contains(kProgressKey)) return metadata;

  // The rules by which a run reads its data were a part of its progress, and before that the first ones.
  if (is_built_in && settings.contains("data"))
    settings.emplace("data_rules", get_or(parse_json(metadata.at(kProgressKey)), "data_rules", 1));
  // These parts of a recipe were fixed.
  for (const char* name : {"short_context", "sampled_softmax", "average"}) settings.emplace(name, 0);
  if (member(settings, "preset") == "modern" || member(settings, "preset") == "speedrun") {
    settings.emplace("muon_by_head", false);
    settings.emplace("table_rate", 1);
    settings.emplace("head_decay", 0.01);
  }
  metadata[kSettingsKey] = to_text(settings);
  return metadata;
}

}  // namespace ft::detail
