// The model that a run starts from, and what the run stores of it.
#include "flashtape/models/config_json.h"
#include "flashtape/models/formats/adapter_file.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/train/tasks/draft.h"
#include "flashtape/train/tasks/settings_table.h"

namespace ft::detail {
namespace {

constexpr const char* kObjectiveKey = "flashtape.objective";

Weights weights_for(const Draft& draft) {
  return draft.options.purpose == ResolveOptions::Purpose::plan ? Weights::optional : Weights::needed;
}

Path folder_of_init(const Draft& draft) {
  const std::string name = draft.settings.init.value_or("");
  return draft.own.model
             ? Path(name)
             : folder_of_model(find_model(name, {draft.note}, weights_for(draft) == Weights::needed));
}

LoadOptions load_options(const Draft& draft) {
  const Settings& settings = draft.settings;
  const bool has_adapter = settings.lora.has_value(),
             keeps_tokenizer = settings.tokenizer == "char" || settings.tokenizer == "bpe";
  return {.device = draft.compute.device,
          .dtype = draft.compute.dtype,
          .with_tokenizer = !settings.tokenizer || keeps_tokenizer,
          .context = settings.context.value_or(draft.own.recipe.context),
          .frozen = has_adapter,
          .keep_adapter = has_adapter,
          .base = settings.base.value_or(""),
          .make = draft.own.model};
}

// Adds to a checkpoint what require_same_task() looks for.
Safetensors labelled(Safetensors contents, const Task& task, const Model& model) {
  if (task.model) contents.metadata[kDescriptionKey] = model.description();
  if (task.objective.has_loss()) contents.metadata[kObjectiveKey] = task.name;
  return contents;
}

// A run's config repeats it only while the model that it started from stays as it was.
void record_checksum_of_init(Draft& draft) {
  Settings& settings = draft.settings;
  if (!settings.init) return settings.init_checksum.reset();
  if (draft.checkpoint() != nullptr || weights_for(draft) == Weights::optional) return;
  const std::string found = checksum_of_model(folder_of_init(draft));
  require(settings.init_checksum.value_or(found) == found, "the model in ", *settings.init,
          " has changed since these settings were recorded, so they would not repeat their run. To start "
          "from it as it is now, remove init_checksum from them");
  settings.init_checksum = found;
}

// Fills the settings that are unset from the recipe that the model keeps, and returns whether it did. It does
// not if they ask for another preset or optimiser, or give an optimiser and its rate in place of a preset.
// From then on, the model keeps what was given too, but not what the run goes on to choose for its own data.
bool inherit_recipe(Settings& settings, CompanionFiles& companions, bool for_chats) {
  const Json given = recipe_among(parse_json(settings.to_json()), for_chats);
  const std::string text = companions.recipe();
  companions.set_recipe(to_text(given));
  if (text.empty() || (settings.optimizer && settings.learning_rate && !settings.preset)) return false;
  Json recipe = parse_json(text);
  const Settings own = Settings::from_json(to_text(recipe_among(recipe, for_chats))),
                 filled = settings.over(own);
  if (filled.preset != own.preset || filled.optimizer != own.optimizer) return false;
  settings = filled;
  recipe.update(given);
  companions.set_recipe(to_text(recipe));
  return true;
}

// A scaled preset's rates suit weights of the sizes that it draws, and would ruin most other models.
void require_form_of_preset(const Draft& draft, bool made_by_a_preset) {
  const Preset preset = draft.preset();
  if (!preset.is_scaled()) return;
  require(!draft.settings.lora, "the recipe of --preset ", preset.name(),
          " does not suit an adapter; leave --preset out");
  const bool is_gpt = dynamic_cast<const Gpt*>(draft.start.model.get()) != nullptr;
  require(is_gpt == (preset.name() == "modern") && draft.config().qk_norm &&
              (!draft.config().tied || made_by_a_preset),
          "the recipe of --preset ", preset.name(),
          " suits only a model that it made; leave --preset out to fine-tune this one");
}

// A chat format may have given the model's tokenizer more tokens.
bool has_same_ids(const Tokenizer& of_model, const Tokenizer& other) {
  for (int32_t id = 0; id < other.size(); ++id) {
    if (id >= of_model.size() || of_model.piece(id) != other.piece(id)) return false;
  }
  return true;
}

void open_init(Draft& draft) {
  Settings& settings = draft.settings;
  const Path folder = folder_of_init(draft);
  draft.open = open_model(folder, load_options(draft), weights_for(draft));
  draft.start = outline_of(draft.open, load_options(draft));
  if (draft.start.adapter) draft.note("Training goes on with the adapter in " + folder.string());
  if (settings.base && !holds_adapter(folder))
    draft.note("--base has no effect on a model that is no adapter");
  if (!settings.lora && holds_adapter(folder))
    draft.note("The adapter is merged, and all weights train; with --lora, only the adapter would");
  if (draft.own.model || draft.kind != RowKind::chats) return;  // These have recipes of their own.

  // The sizes alone do not tell its tied models from a published Qwen3.
  const bool made_by_a_preset =
      draft.start.companions.recipe().find(draft.preset().name()) != std::string::npos;
  const bool inherits =
      !settings.lora && explaining("cannot read the recipe of the model in " + folder.string(), [&] {
        return inherit_recipe(settings, draft.start.companions, draft.has_chats);
      });
  if (!inherits) require_form_of_preset(draft, made_by_a_preset);
  const int layers = draft.config().layers;
  require(settings.layers || draft.asked.depth.value_or(layers) == layers,
          "the model to start from has depth ", layers, ", which cannot change to ",
          draft.asked.depth.value_or(0));
  if (inherits && settings.preset && !draft.asked.preset)
    draft.note("The model goes on with its own recipe, which is from --preset " + *settings.preset);
}

void open_preset(Draft& draft) {
  draft.open = [preset = draft.preset(), config = draft.config()](const LoadOptions& options) {
    GptConfig sized = config;
    sized.context = options.context;
    return SavedLanguageModel{preset.make_model(sized, options.device, options.dtype)};
  };
  draft.start.companions.set_recipe(to_text(recipe_to_keep(parse_json(draft.settings.to_json()))));
}

// All that is done to the weights. It waits until the task's `model` is called, so that a plan needs none.
struct ModelSteps {
  // Returns the model, and the tokens that got new rows in it.
  std::pair<SavedLanguageModel, std::vector<int32_t>> run(const ModelSetup& setup) const {
    LoadOptions wanted = options;
    std::tie(wanted.device, wanted.dtype, wanted.context) =
        std::tie(setup.device, setup.dtype, setup.context);
    SavedLanguageModel loaded = open(wanted);
    const std::vector<int32_t> new_tokens = format_tokens.draw_rows(*loaded.model);
    require(new_tokens.empty() || !loaded.adapter,
            "the chat format needs new tokens, which an adapter cannot get later on. ", kMergeFirst);
    if (new_adapter) {
      LoraAdapter& adapter = loaded.adapter.emplace(*new_adapter).adapter;
      adapter.new_tokens = new_tokens;
      attach_adapter(*loaded.model, adapter);
    }
    return {loaded, new_tokens};
  }

  OpenedModel open{};
  LoadOptions options;
  FormatTokens format_tokens{};
  std::optional<AttachedAdapter> new_adapter{};
};

std::string describe_new_tokens(const std::vector<int32_t>& ids, const Tokenizer& tokenizer) {
  std::string listed;
  for (const int32_t id : ids) listed += " " + tokenizer.piece(id);
  return ids.empty() ? "" : "The model gets new embeddings for the tokens" + listed;
}

}  // namespace

void require_same_task(const Task& task, const ModelFile& checkpoint) {
  require(task.model || !checkpoint.has(kDescriptionKey),
          "its model is defined by the program that trained it");
  require(!task.model || checkpoint.has(kDescriptionKey),
          "it is a run of `flashtape train`, and not of this program");
  require(checkpoint.has(kObjectiveKey) == task.objective.has_loss(),
          "it was trained with another objective, by another program");
  if (!task.objective.has_loss()) return;
  require(checkpoint.metadata.at(kObjectiveKey) == task.name,
          "it was trained with the objective of the task '", checkpoint.metadata.at(kObjectiveKey),
          "', and this one is '", task.name, "'");
}

void open_start(Draft& draft) {
  const Task& own = draft.own;
  if (const ModelFile* checkpoint = draft.checkpoint()) {
    explaining(draft.options.resumed->failure, [&] {
      draft.open = open_model(*checkpoint, load_options(draft), Weights::needed);
      draft.start = outline_of(draft.open, load_options(draft));
    });
  } else if (draft.settings.init) {
    open_init(draft);
  } else if (own.model) {
    draft.open = [](const LoadOptions& options) {
      return SavedLanguageModel{make_own_model(options, options.context)};
    };
    draft.start = outline_of(draft.open, load_options(draft));
  } else {
    require(!draft.has_chats,
            draft.kind == RowKind::prompts ? "a reward fine-tunes" : "the data is chats, which fine-tune",
            " a trained model; name one with --init. To train on one field "
            "of each row as text, name it with --text-field");
  }
  std::optional<Tokenizer>& tokenizer = draft.start.tokenizer;
  if (tokenizer && own.tokenizer && own.training.defined() && !draft.settings.data)
    require(has_same_ids(*tokenizer, *own.tokenizer),
            "the task's tokenizer is not that of the model to start from, so the ids in "
            "its data stand for other text than the model has learned");
  if (!tokenizer) tokenizer = own.tokenizer;
  draft.start.companions.texts.insert(own.companions.texts.begin(), own.companions.texts.end());
}

std::function<std::shared_ptr<LanguageModel>(const ModelSetup&)> open_init_again(const Draft& draft,
                                                                                 const ChatFormat& format) {
  const Settings& settings = draft.settings;
  return explaining(
      "the run needs the model that it starts from, " + settings.init.value_or("") + ", as its reference",
      [&] {
        const Path folder = folder_of_init(draft);
        require(!draft.given.out || !run_holds(*draft.given.out, folder),
                "it would replace that model; choose another --out");
        require(draft.checkpoint() == nullptr || settings.init_checksum == checksum_of_model(folder),
                "that model has changed since the run began");
        ModelSteps steps{.options = load_options(draft)};
        steps.options.frozen = true, steps.options.keep_adapter = false;
        steps.open = open_model(folder, steps.options, weights_for(draft));
        SavedLanguageModel outline = outline_of(steps.open, steps.options);
        if (!outline.tokenizer) outline.tokenizer = draft.start.tokenizer;
        steps.format_tokens = give_chat_format(outline, format, [](const std::string&) {});
        return [steps, seed = draft.recipe().seed](const ModelSetup& setup) {
          const random::ScopedState as_for_the_run({.seed = seed});
          return steps.run(setup).first.model;
        };
      });
}

void require_same_shape(const Draft& draft) {
  const Settings& given = draft.settings;
  GptConfig config = draft.config();
  config.norm = config.norm_kind();
  config.positions = config.position_kind();
  config.activation = config.activation_kind();
  config.qkv_bias = config.qkv_bias.value_or(config.bias);
  if (config.windows.empty()) config.windows = {0};
  const Json actual = config_to_json(config);
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.policy.change != Policy::check_model || !(given.*field) || !actual.contains(setting.name))
      return;
    const auto shown = [](const Json& value) {
      return value.is_string() ? value.get<std::string>() : to_text(value);
    };
    const Json asked = *(given.*field);
    require(asked == actual[setting.name], "the model to start from has ", setting.name, " ",
            shown(actual[setting.name]), ", which cannot change to ", shown(asked));
  });
}

void choose_adapter(Draft& draft) {
  const Settings& settings = draft.settings;
  if (!settings.lora) return;
  const std::optional<AttachedAdapter>& attached = draft.start.adapter;
  const LoraOptions own = attached ? attached->adapter.options : LoraOptions();
  const LoraOptions asked = LoraOptions{*settings.lora, settings.lora_alpha ? settings.lora_alpha : own.alpha,
                                        settings.lora_targets.value_or(own.targets)}
                                .resolved(*draft.start.model);
  require(!attached || asked == own, "the adapter has rank ", own.rank, ", alpha ", own.alpha.value_or(0),
          " and the targets ", to_text(Json(own.targets)), ", which cannot change. ", kMergeFirst,
          " for another adapter");
  std::string targets;
  for (const std::string& target : asked.targets) targets += join(targets.empty() ? "" : ", ", target);
  draft.note(join("LoRA: rank ", asked.rank, " and alpha ", asked.alpha.value_or(0), " on ", targets));
  if (attached) return;
  const Path folder = folder_of_init(draft);
  require(!draft.own.model || ModelFile::in(folder_of_model(folder)),
          "with --lora, --init must name the folder of a run");
  draft.new_adapter = {{asked}, identify_base(settings.init.value_or(""), folder, weights_for(draft))};
}

void finish_model(Draft& draft) {
  record_checksum_of_init(draft);
  Task& task = draft.task;
  if (!draft.open) open_preset(draft);
  if (task.name.empty() && !draft.own.model) task.name = describe_sizes(draft.config());
  if (draft.settings.lora) task.name += join(", LoRA of rank ", *draft.settings.lora);
  task.tokenizer = draft.start.tokenizer;
  task.companions = draft.start.companions;

  // Which of the adapter's tokens are new shows only in the weights, so `model` leaves that here for
  // `contents`.
  const auto saved =
      std::make_shared<SavedLanguageModel>(SavedLanguageModel{nullptr, task.tokenizer, task.companions});
  task.model = [saved,
                steps = ModelSteps{draft.open, load_options(draft), draft.format_tokens, draft.new_adapter},
                note = draft.note](const ModelSetup& setup) {
    const auto [loaded, new_tokens] = steps.run(setup);
    if (!dry_run()) saved->adapter = loaded.adapter;
    if (!dry_run() && saved->tokenizer) note(describe_new_tokens(new_tokens, *saved->tokenizer));
    return loaded.model;
  };
  draft.contents = [saved, own = draft.own](const Model& model) {
    return labelled(contents_of(model, *saved), own, model);
  };

  draft.write_beside = KeptBase::remove;
  const std::optional<AttachedAdapter>& adapter = draft.new_adapter ? draft.new_adapter : draft.start.adapter;
  if (!adapter || draft.options.purpose != ResolveOptions::Purpose::train) return;
  require(!draft.given.out || !run_holds(*draft.given.out, adapter->base.folder),
          "the run would replace the model in ", adapter->base.folder.string(),
          ", which its adapter needs as its base; choose another --out");
  draft.write_beside = [base = KeptBase(adapter->base)](const Path& folder) { base.write(folder); };
}

void finish_own_model(Draft& draft) {
  record_checksum_of_init(draft);
  const Task& own = draft.own;
  if (draft.checkpoint() != nullptr) {
    draft.task.model = [own, checkpoint = *draft.checkpoint(),
                        failure = draft.options.resumed->failure](const ModelSetup& setup) {
      std::shared_ptr<Model> model = own.make_model(setup, random::state().seed);
      explaining(failure, [&] {
        checkpoint.require_description_of(*model);
        model->parameters().load(checkpoint.tensors);
      });
      return model;
    };
  } else if (draft.settings.init) {
    draft.task.model = [own, init = *draft.settings.init](const ModelSetup& setup) {
      std::shared_ptr<Model> model = own.make_model(setup, random::state().seed);
      model->parameters().load(init);
      return model;
    };
  }
  draft.contents = [own](const Model& model) {
    return labelled(contents_of(model, {.companions = own.companions}), own, model);
  };
  draft.write_beside = KeptBase::remove;
}

}  // namespace ft::detail
