// The model's config and the recipe, as they follow from a draft's settings.
#include "flashtape/train/tasks/draft.h"

#include "flashtape/models/config_json.h"
#include "flashtape/train/tasks/settings_table.h"

namespace ft::detail {
namespace {

bool is_default(const TrainOptions& recipe) {
  const auto spelled = [](const TrainOptions& options) {
    Settings settings;
    settings.record(options);
    return join(settings.to_json(), options.learning_rate(options.steps / 2), options.fp8,
                options.optimizer.parameter_groups.size(), options.attention.has_value(),
                options.recompute.has_value(), options.dropout.has_value());
  };
  return spelled(recipe) == spelled({});
}

TrainOptions fine_tuning_recipe() {
  return {.steps = 500, .batch = 4, .optimizer = {.learning_rate = 1e-4, .beta2 = 0.95}, .warmup_steps = 20};
}

// An adapter starts at zero, and needs larger steps than the weights would. Wider models need smaller ones.
TrainOptions lora_recipe(int width) {
  TrainOptions recipe = fine_tuning_recipe();
  recipe.optimizer.learning_rate = width <= 1024 ? 1e-3 : width <= 2048 ? 5e-4 : 2.5e-4;
  recipe.optimizer.weight_decay = 0;
  return recipe;
}

// The recipe that the settings override.
TrainOptions default_recipe(const Draft& draft) {
  if (draft.uses_own_recipe()) return draft.own.recipe;
  if (draft.settings.init && !draft.settings.preset)
    return draft.settings.lora ? lora_recipe(draft.config().width) : fine_tuning_recipe();
  TrainOptions recipe = draft.preset().recipe(draft.config(), draft.groups());
  // These two would only set a trained model back.
  if (draft.settings.init) recipe.short_context = recipe.sampled_softmax = 0;
  return recipe;
}

}  // namespace

bool Draft::uses_own_recipe() const { return own.model ? !settings.lora : !is_default(own.recipe); }

Preset Draft::preset() const {
  return Preset(settings.preset.value_or(Preset().name()), settings.depth.value_or(Preset::kDefaultDepth));
}

Preset::Groups Draft::groups() const {
  const Preset::Groups usual;
  return {settings.muon_by_head.value_or(usual.muon_by_head), settings.table_rate.value_or(usual.table_rate),
          settings.head_decay.value_or(usual.head_decay)};
}

GptConfig Draft::config() const {
  if (start.model) {
    GptConfig config = config_of(*start.model) != nullptr ? *config_of(*start.model) : GptConfig();
    config.dropout = settings.dropout.value_or(0);
    return config;
  }
  GptConfig config = preset().config();
  config.bias = config.bias && settings.form.value_or("gpt2") == "gpt2";
  Json fields{{"context", or_null(settings.context)}};
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.policy.change == Policy::check_model) fields[setting.name] = or_null(settings.*field);
  });
  update_config(config, fields);
  if (new_vocab > 0) config.vocab = new_vocab;
  config.dropout = settings.dropout.value_or(config.dropout);
  return config.resolved();
}

TrainOptions Draft::recipe() const {
  const TrainOptions base = default_recipe(*this);
  TrainOptions recipe = settings.over_recipe(base);
  if (preset().is_scaled() && settings.schedule == "wsd")
    recipe.schedule = base.schedule;  // which decays for longer
  if (start.tokenizer && !own.objective.has_loss()) recipe.token_bytes = start.tokenizer->byte_counts();
  return recipe;
}

}  // namespace ft::detail
