// The model that a run starts from, with or without LoRA.
#include "flashtape/models/formats/hub.h"
#include "flashtape/train/run/adapter_file.h"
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

}  // namespace

SavedLanguageModel load_to_train(const Settings& settings, LoadOptions options, const Note& note) {
  const Path folder = folder_of_model(find_model(settings.init.value_or(""), {note}));
  options.keep_adapter = options.frozen = settings.lora.has_value();
  SavedLanguageModel start = load_language_model(folder, options);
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
