// The model that a run starts from, with or without LoRA.
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/train/run/adapter_file.h"
#include "flashtape/train/run/earlier_run.h"
#include "flashtape/train/run/prepare.h"

namespace ft::detail {
namespace {

void require_same_adapter(const Settings& settings, const LoraOptions& own, const GptConfig& config) {
  const LoraOptions asked =
      LoraOptions{settings.lora.value_or(own.rank), settings.lora_alpha ? settings.lora_alpha : own.alpha,
                  settings.lora_targets.value_or(own.targets)}
          .resolved(config);
  require(asked == own, "the adapter has rank ", own.rank, ", alpha ", own.alpha.value_or(0),
          " and the targets ", to_text(Json(own.targets)), ", which cannot change. ", kMergeFirst,
          " for another adapter");
}

// A scaled preset's rates suit weights of the sizes that it draws, and would ruin most other models.
void require_form_of_preset(const Settings& settings, const SavedLanguageModel& start) {
  const Preset preset = settings.chosen_preset();
  if (!preset.is_scaled()) return;
  require(!settings.lora, "the recipe of --preset ", preset.name(),
          " does not suit an adapter; leave --preset out");
  require(start.is_gpt() == (preset.name() == "modern") && start.config().qk_norm && !start.config().tied,
          "the recipe of --preset ", preset.name(),
          " suits only a model that it made; leave --preset out to fine-tune this one");
}

}  // namespace

void require_same_depth(const Settings& given, const GptConfig& config) {
  require(given.layers || given.depth.value_or(config.layers) == config.layers,
          "the model to start from has depth ", config.layers, ", which cannot change to ",
          given.depth.value_or(0));
}

SavedLanguageModel load_to_train(Settings& settings, LoadOptions options, bool for_chats, const Note& note) {
  const Path folder = folder_of_model(find_model(settings.init.value_or(""), {note}));
  Transaction::finish(folder / kModelFile);
  const Settings given = settings;
  const auto [inherits, recipe] = inherit_recipe(settings, folder, for_chats);
  options.dropout = settings.dropout.value_or(0);
  options.keep_adapter = options.frozen = settings.lora.has_value();
  SavedLanguageModel start = load_language_model(folder, options);
  if (!recipe.empty()) start.companions.set_recipe(recipe);
  if (!inherits) require_form_of_preset(settings, start);
  require_same_depth(given, start.config());
  if (inherits && settings.preset && !given.preset)
    note("The model goes on with its own recipe, which is from --preset " + *settings.preset);
  if (start.adapter) note("Training goes on with the adapter in " + folder.string());
  if (settings.base && !holds_adapter(folder)) note("--base has no effect on a model that is no adapter");
  if (!settings.lora && holds_adapter(folder))
    note("The adapter is merged, and all weights train; with --lora, only the adapter would");
  return start;
}

void adapt_as_asked(SavedLanguageModel& start, const Settings& settings,
                    const std::vector<int32_t>& new_tokens) {
  if (start.adapter) return require_same_adapter(settings, start.adapter->adapter.options, start.config());
  const std::optional<LoraOptions> options = settings.lora_options();
  if (!options) return;
  Gpt model = as_gpt(start, "--lora needs a GPT, and this is a speedrun model").model;
  const LoraAdapter adapter{options->resolved(model.config()), new_tokens};
  attach_adapter(model, adapter);
  start.model = std::make_shared<Gpt>(model);
  const std::string name = settings.init.value_or("");
  start.adapter = {adapter, identify_base(name, find_model(name))};
}

}  // namespace ft::detail
