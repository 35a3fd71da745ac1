#include "flashtape/train/tasks/resolve.h"

#include <set>

#include "flashtape/models/config_json.h"
#include "flashtape/models/formats/adapter_file.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/train/data/data_files.h"
#include "flashtape/train/tasks/draft.h"
#include "flashtape/train/tasks/settings_table.h"

namespace ft {
namespace {

using namespace detail;

constexpr int kDefaultCheckpointEvery = 250;

// So that the run resumes from any working folder.
Settings with_absolute_paths(Settings settings) {
  const auto make_absolute = [](std::string& path) {
    require(!path.empty(), "a path in the settings is empty");
    path = std::filesystem::absolute(path).lexically_normal();
  };
  for (auto* paths : {&settings.data, &settings.val_data}) {
    if (*paths) std::ranges::for_each(**paths, make_absolute);
  }
  for (auto* model : {&settings.init, &settings.base}) {
    if (*model && !is_hub_name(**model)) make_absolute(**model);
  }
  if (settings.tokenizer && !is_built_in_tokenizer(*settings.tokenizer)) make_absolute(*settings.tokenizer);
  if (settings.chat_format && names_template_file(*settings.chat_format))
    make_absolute(*settings.chat_format);
  if (settings.reward) settings.reward = with_absolute_files(*settings.reward);
  return settings;
}

// Returns `given` over the stored settings, as each setting's policy allows.
Settings over_stored(Settings given, const StoredRun& run, const Note& note) {
  Settings stored = run.settings;
  if (run.step != stored.steps && std::exchange(given.minutes, std::nullopt))
    note(join("The run first finishes its ", stored.steps.value_or(0),
              " steps. After that, --resume with --minutes trains for that much longer"));
  if (!stored.preset && !stored.init && given.preset == Preset().name()) given.preset.reset();
  if (run.checkpoint && keeps_base(run.checkpoint->folder)) stored.base.reset();
  require(!stored.chat_format || !given.context || given.context == stored.context,
          "a run on chats cannot change its context, which is ", stored.context.value_or(0));
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.policy.change == Policy::forget) (stored.*field).reset();
    if (!(given.*field) || given.*field == stored.*field) return;
    const std::string was = stored.*field ? to_text(Json(*(stored.*field))) : "unset";
    require(setting.policy.change != Policy::refuse, "a run cannot change its ", setting.name, ", which is ",
            was);
    if (setting.policy.change == Policy::note)
      note(join("From here on, ", setting.name, " is ", to_text(Json(*(given.*field))), " instead of ", was));
  });
  return given.over(stored);
}

Draft first_draft(const Task& task, const Settings& given, const ResolveOptions& options) {
  require(int{given.steps.has_value()} + int{given.epochs.has_value()} + int{given.minutes.has_value()} <= 1,
          "--steps, --epochs and --minutes each set the run's length; give only one of them");
  require(task.training.defined() == task.held_out.defined(),
          "a task needs both training and held-out data, or neither");
  // A model may be made many times, and each time has the same to say.
  const Note note = [print = options.on_note,
                     said = std::make_shared<std::set<std::string>>()](const std::string& text) {
    if (print && !text.empty() && said->insert(text).second) print(text);
  };
  if (const StoredRun* run = options.resumed; run != nullptr && run->checkpoint)
    explaining(run->failure, [&] { require_same_task(task, *run->checkpoint); });
  Settings settings = with_absolute_paths(given);
  if (options.resumed != nullptr) settings = over_stored(settings, *options.resumed, note);
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.applies_to(task) || !std::exchange(settings.*field, std::nullopt)) return;
    note(join("The setting ", setting.name, " has no effect, since this program makes its own ",
              setting.policy.topic <= Policy::feedback ? "data" : "model"));
  });
  require(settings.lora || !(settings.lora_alpha || settings.lora_targets),
          "--lora-alpha and --lora-targets need --lora RANK");
  require(settings.init || !settings.lora, "--lora adapts a trained model; name one with --init");
  settings.out.reset();

  std::optional<memory::DryRun> for_any_device;
  if (options.purpose == ResolveOptions::Purpose::plan) for_any_device.emplace();
  const Settings::Compute compute = settings.compute();
  settings.dtype = name_of(compute.dtype);
  const Resolved so_far{.task = task, .settings = settings, .compute = compute};
  return {so_far, /*own=*/task, given, /*asked=*/settings, options, note};
}

std::optional<DataFiles> open_data_files(Draft& draft) {
  Settings& settings = draft.settings;
  const bool needs_files =
      draft.options.purpose == ResolveOptions::Purpose::train && !draft.own.training.defined();
  if (!settings.data && !needs_files) return std::nullopt;
  if (draft.checkpoint() == nullptr) settings.data_rules = static_cast<int>(settings.text().rules);
  const Note& progress = draft.options.on_progress;
  DataFiles files{
      open_corpus(settings.data.value_or(std::vector<std::string>()), settings, draft.note, progress)};
  std::vector<Path> paths = files.training.files();
  if (settings.val_data) {
    const Corpus& held_out =
        files.held_out.emplace(open_corpus(*settings.val_data, settings, draft.note, progress));
    paths.insert(paths.end(), held_out.files().begin(), held_out.files().end());
    if (settings.text().rules != DataRules::first_release)
      leave_out_held_out(files.training, held_out, draft.note);
  }
  for (const Path& path : paths) {
    draft.data_files.push_back(path);
    if (is_token_file(path)) draft.data_files.push_back(tokenizer_path_of(path));
  }
  // A run stores a chat format only if its data is chats.
  draft.has_chats =
      draft.checkpoint() != nullptr
          ? settings.chat_format.has_value()
          : is_chat_data(files.training, settings, /*has_trained_model=*/settings.init || draft.own.model);
  return files;
}

// A run stores the size of its groups only if it is GRPO, and beta only if it is DPO.
void choose_kind(Draft& draft, const std::optional<DataFiles>& files) {
  const Settings& settings = draft.settings;
  const bool has_reward = settings.reward || (draft.own.reward && files);
  require(files || !has_reward, "a reward needs prompts to answer; name them with --data");
  if (draft.checkpoint() != nullptr) {
    const Settings& stored = draft.options.resumed->settings;
    draft.kind = stored.group ? RowKind::prompts : stored.beta ? RowKind::pairs : RowKind::chats;
  } else if (has_reward) {
    draft.kind = RowKind::prompts, draft.has_chats = true;
  } else if (draft.has_chats && files && has_pairs(files->training, settings)) {
    draft.kind = RowKind::pairs;
  }
  require(draft.kind == RowKind::prompts || !(settings.group || settings.tokens || settings.reward_timeout),
          "--group, --tokens and --reward-timeout need --reward");
  require(draft.kind == RowKind::pairs || !settings.beta,
          "--beta is for DPO, which needs rows with 'chosen' and 'rejected', and no --reward");
}

void choose_data(Draft& draft, const std::optional<DataFiles>& files) {
  if (!files) return train_without_files(draft);
  if (draft.kind == RowKind::pairs) return train_on_pairs(draft, *files);
  if (draft.kind == RowKind::prompts) return train_on_rewards(draft, *files);
  draft.has_chats ? train_on_chats(draft, *files) : train_on_text(draft, *files);
}

// Gives each rank a row of a batch that the user did not choose. The step keeps its rows if it has enough.
void share_batch(Draft& draft) {
  const TrainOptions recipe = draft.recipe();
  const int sharers =
      draft.options.group.size() / draft.settings.tensor.value_or(1) / std::max(1, recipe.ring);
  if (draft.given.batch || recipe.batch >= sharers) return;
  const int rows = recipe.batch * recipe.accumulate;
  int batch = sharers;
  while (batch < rows && rows % batch != 0) ++batch;
  draft.settings.batch = batch;
  draft.settings.accumulate = std::max(1, rows / batch);
  if (batch > rows)
    draft.note(join("A step has ", batch, " sequences instead of ", rows, ", so that each rank has one"));
}

// It leaves out what follows from other settings or only repeats the form, so that those can still be
// changed.
void record_config(Settings& settings, const GptConfig& config, bool has_tokenizer) {
  Json fields = parse_json(config_to_text(config));
  for (const char* name : {"hidden", "kv_heads", has_tokenizer ? "vocab" : ""}) fields.erase(name);
  for_each_setting([&]<class T>(const Setting& setting, std::optional<T> Settings::*field) {
    if (setting.policy.change == Policy::check_model && !(settings.*field) && fields.contains(setting.name))
      settings.*field = fields[setting.name].get<T>();
  });
  settings.dropout = config.dropout;
  settings.attention = settings.attention.value_or("fused");
  settings.recompute = settings.recompute.value_or("none");
}

// Writes the defaults into the settings, so that they repeat the run, and gives the task its recipe.
void record_all(Draft& draft) {
  Settings& settings = draft.settings;
  if (draft.uses_own_recipe() && settings.preset)
    draft.note("This program's own recipe takes the place of that of --preset " + *settings.preset);
  if (!draft.own.model) record_config(settings, draft.config(), draft.start.tokenizer.has_value());
  if (const Preset::Groups groups = draft.groups(); draft.preset().is_scaled())
    std::tie(settings.muon_by_head, settings.table_rate, settings.head_decay) =
        std::tie(groups.muon_by_head, groups.table_rate, groups.head_decay);
  const Settings before = settings;
  settings.record(draft.task.recipe = draft.recipe());
  if (!settings.minutes) {
    settings.checkpoint_every = settings.checkpoint_every.value_or(kDefaultCheckpointEvery);
  } else {
    std::tie(settings.steps, settings.eval_every) = std::tie(before.steps, before.eval_every);
  }
}

}  // namespace

Resolved resolve(const Task& task, const Settings& given, const ResolveOptions& options) {
  Draft draft = first_draft(task, given, options);
  const std::optional<DataFiles> files = open_data_files(draft);
  choose_kind(draft, files);
  // The other tasks, such as a vision transformer's, may have no language model, and lack only their length.
  const bool needs_language_model =
      !task.model || !task.training.defined() || task.tokenizer || draft.settings.lora;
  if (needs_language_model) {
    open_start(draft);
    choose_tokenizer(draft, files);
    choose_data(draft, files);
    choose_adapter(draft);
  }
  share_batch(draft);
  choose_length(draft);
  record_all(draft);
  needs_language_model ? finish_model(draft) : finish_own_model(draft);
  return draft;
}

}  // namespace ft
