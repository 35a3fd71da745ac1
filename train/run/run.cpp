// Sets a run up: claims its folder, resolves its settings, and restores its checkpoint.
#include "flashtape/train/run/run.h"

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/models/formats/peft.h"
#include "flashtape/train/layout.h"
#include "flashtape/train/run/earlier_run.h"
#include "flashtape/train/run/run_length.h"
#include "flashtape/train/run/run_state.h"
#include "flashtape/train/run/settings_table.h"

namespace ft {
namespace {

using namespace detail;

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
  return settings;
}

Settings resumed_settings(Settings given, const Settings& stored, bool has_finished, const Note& note) {
  if (!has_finished && std::exchange(given.minutes, std::nullopt))
    note(join("The run first finishes its ", stored.steps.value_or(0),
              " steps. After that, --resume with --minutes trains for that much longer"));
  for_each_setting([&](const Setting& setting, auto field) {
    if (!(given.*field) || given.*field == stored.*field) return;
    const std::string name = setting.name, was = stored.*field ? to_text(Json(*(stored.*field))) : "unset";
    if (name == "preset" && !stored.preset && !stored.init && given.preset == "tiny") return;
    if (name == "epochs" || name == "minutes") return;  // which are stored as steps
    // The model's sizes are held against the model itself.
    const bool fixed = name == "init" || name == "tokenizer" || name == "preset" || name == "optimizer" ||
                       name == "lora" || name == "chat_format" || name == "depth" ||
                       (name == "context" && stored.chat_format);
    require(!fixed, "a run cannot change its ", name, ", which is ", was);
    if (setting.kind == Setting::recipe || name == "seed" || name == "dtype")
      note(join("From here on, ", name, " is ", to_text(Json(*(given.*field))), " instead of ", was));
  });
  Settings settings = given.over(stored);
  settings.ring = given.ring;  // These two go with the launch.
  settings.tensor = given.tensor;
  settings.stretches = given.stretches;
  return settings;
}

void split_gpt(Prepared& parts, const Group& tensor_ranks) {
  if (!parts.text || !parts.text->gpt)
    fail("a speedrun model cannot be split over tensor ranks; leave --tensor out");
  Gpt& model = parts.text->gpt->model;
  model.split_over(tensor_ranks);
  parts.model = parts.text->saved.model = std::make_shared<Gpt>(model);
}

}  // namespace

void Run::State::claim(Start start) {
  if (folder.locked() || !leads()) return;
  const Path& path = folder.path();
  const bool is_new_to_us = !present(path / kRunLock);
  require(!is_new_to_us || !holds_model(path) || !present(path / "config.json"), path.string(),
          " is a Hugging Face folder, whose weights a run would destroy; choose another --out");
  require(!is_new_to_us || !present(path / kPeftConfig), path.string(),
          " holds a PEFT adapter, which PEFT would go on loading instead of the run's; choose another --out");
  require(!is_new_to_us || start != Start::fresh || folder.has_model() || !present(path / kMetricsFile),
          path.string(), " has a ", kMetricsFile,
          " that a run would replace; pass --overwrite, or choose another --out");
  require(!is_new_to_us || folder.has_model() || !present(path / kBaseFolder), path.string(),
          " has a folder ", kBaseFolder, ", which a run would replace; choose another --out");
  for (const std::string& data : settings.data.value_or(std::vector<std::string>()))
    require(!same_file(data, path), "a run needs a folder of its own, not that of its data");
  folder.lock();
  require(start != Start::fresh || !folder.has_model(), path.string(),
          " already holds a model; pass --resume or --overwrite, or choose another --out");
  folder.remove_stop_file();  // That was a request to an earlier run.
}

Run::State::State(std::optional<Task> own_task, const Settings& given, Start start, RunHooks given_hooks,
                  const Group& ranks)
    : clock(given_hooks.started.value_or(Stopwatch::Clock::now())),
      task(std::move(own_task)),
      group(ranks),
      folder(given.out.value_or("")),
      settings(with_absolute_paths(given)),
      as_given(given) {
  require(!folder.path().empty(), "a run needs a folder: name one with --out");
  hooks = leads() ? std::move(given_hooks)
                  : RunHooks{.should_stop = given_hooks.should_stop, .interrupted = given_hooks.interrupted};
  settings.out.reset();
  require(int{given.steps.has_value()} + int{given.epochs.has_value()} + int{given.minutes.has_value()} <= 1,
          "--steps, --epochs and --minutes each set the run's length; give only one of them");
  if (given.timeout) Group::set_time_limit(*given.timeout);  // before the first wait
  const std::optional<SafetensorsFile> checkpoint = start == Start::resume ? open_for_resume() : std::nullopt;
  if (present(folder.path())) claim(start);  // early, since reading the data may take long

  const ScopedSettings applied(settings);
  note(describe_device_choice(settings));
  settings.dtype = name_of(settings.compute().dtype);
  prepare_and_resolve_length(checkpoint);
  start_trainer(checkpoint);

  claim(start);
  if (start == Start::resume && leads()) find_best();
  if (leads()) metrics.emplace(folder.path(), trainer->steps_done(), clock);
  // This also makes every rank finish reading the folder before rank 0 writes to it.
  earlier_run_remains = on_any_rank(start == Start::overwrite && leads() && folder.has_model());
  if (!earlier_run_remains) return;
  folder.require_replaceable();
  note("The run in " + folder.path().string() + " stays until this one has an evaluated checkpoint");
}

// Takes the run's stored settings, and returns its checkpoint if it has one.
std::optional<SafetensorsFile> Run::State::open_for_resume() {
  require(folder.has_model() || present(folder.config_file()), "there is no run to resume in ",
          folder.path().string());
  claim(Start::resume);
  group.sum(0);  // the other ranks wait until the folder is in order
  std::optional<SafetensorsFile> checkpoint = folder.open_checkpoint(notes());
  explaining(cannot_resume(), [&] {
    stored = stored_settings(checkpoint);
    steps_at_start = get_or(progress, "step", 0);
  });
  if (checkpoint && present(folder.path() / kBaseFolder)) stored.base.reset();
  settings = resumed_settings(settings, stored, steps_at_start == stored.steps, notes());
  if (!checkpoint) note("The run has no checkpoint, so it starts again from its first step");
  return checkpoint;
}

Prepared Run::State::prepare(const std::optional<SafetensorsFile>& checkpoint) {
  const Group tensor_ranks = tensor_ranks_of(group, settings.tensor.value_or(1));
  if (task) return prepare_task(*task, settings, checkpoint, tensor_ranks, notes());
  const Settings::Compute compute = settings.compute();
  const LoadOptions load{.device = compute.device,
                         .dtype = compute.dtype,
                         .attention = parse_backend(settings.attention.value_or("fused")),
                         .dropout = settings.dropout.value_or(0),
                         .recompute = parse_recompute(settings.recompute.value_or("none")),
                         .context = settings.context.value_or(0),
                         .keep_adapter = true,
                         .base = settings.base.value_or("")};
  std::optional<SavedLanguageModel> resumed;
  if (checkpoint)
    resumed = explaining(cannot_resume(), [&] { return restore(*checkpoint, folder.path(), load); });
  if (!checkpoint) progress["data_rules"] = DataRules::current;
  const int rules = explaining(cannot_resume(), [&] { return get_or(progress, "data_rules", 1); });
  require(1 <= rules && rules <= static_cast<int>(DataRules::current), cannot_resume(),
          ": a later Flashtape has read its data");
  const auto before_new_model = [&](const GptConfig& config, const TrainOptions& options) {
    require_room({.model = config,
                  .training = options,
                  .device = compute.device,
                  .dtype = compute.dtype,
                  .preset = settings.chosen_preset()});
  };
  Prepared prepared =
      prepare_language_model(settings, load, std::move(resumed), static_cast<DataRules>(rules),
                             budget ? &*budget : nullptr, before_new_model, notes());
  if (tensor_ranks.size() > 1) split_gpt(prepared, tensor_ranks);
  return prepared;
}

void Run::State::prepare_and_resolve_length(const std::optional<SafetensorsFile>& checkpoint) {
  const Settings asked = settings;
  if (asked.minutes) budget.emplace(asked, clock, group);
  settings.checkpoint_every = settings.checkpoint_every.value_or(kCheckpointEvery);
  require_apart(folder.files(), parts.emplace(prepare(checkpoint)).data_files);
  if (!checkpoint) require_same_init();
  if (parts->text && parts->text->saved.adapter) {
    folder.require_apart_from_base(parts->text->saved.adapter->base.folder);
    if (leads()) base.emplace(parts->text->saved.adapter->base);
  }
  parts->options.optimizer.group = group;
  if (parts->text && settings.init) require_room(step_setup());
  const int rows = parts->options.batch * parts->options.accumulate;
  share_batch(parts->options);
  settings.batch = parts->options.batch;
  settings.accumulate = parts->options.accumulate;
  if (settings.batch > rows)
    note(join("A step has ", parts->options.batch, " sequences instead of ", rows,
              ", so that each rank has one"));
  try {
    resolve_length(asked, settings, *parts, budget ? &*budget : nullptr, steps_at_start, notes());
  } catch (const OutOfMemory& error) {  // The budget times real steps.
    throw OutOfMemory(with_advice(error));
  }
  if (checkpoint && settings.steps > stored.steps) regularise_for_length(as_given, settings, *parts, notes());
  if (!checkpoint && settings.init) {
    regularise_for_length(asked, settings, *parts, notes());
    if (!asked.learning_rate) lower_rate_of_short_run(settings, *parts, notes());
  }
  const bool goes_on_from_stored = checkpoint || settings.steps == stored.steps;
  if (settings.stretches || !goes_on_from_stored) return;
  parts->options.stretches = stretches_from_here(stored, steps_at_start, parts->options.steps);
  if (!parts->options.stretches.empty()) settings.stretches = parts->options.stretches;
}

// A run's config repeats it only while the model that it started from stays as it was.
void Run::State::require_same_init() {
  if (!settings.init) return settings.init_checksum.reset();
  const std::string found =
      checksum_of_model(task ? Path(*settings.init) : folder_of_model(find_model(*settings.init)));
  require(settings.init_checksum.value_or(found) == found, "the model in ", *settings.init,
          " has changed since these settings were recorded, so they would not repeat their run. To start "
          "from it as it is now, remove init_checksum from them");
  settings.init_checksum = found;
}

// Gives each rank a row of a batch that the user did not choose. The step keeps its rows if it has enough.
void Run::State::share_batch(TrainOptions& options) const {
  const int sharers = group.size() / settings.tensor.value_or(1) / std::max(1, options.ring);
  if (as_given.batch || options.batch >= sharers) return;
  const int rows = options.batch * options.accumulate;
  options.batch = sharers;
  while (options.batch < rows && rows % options.batch != 0) ++options.batch;
  options.accumulate = std::max(1, rows / options.batch);
}

void Run::State::require_room(StepSetup setup) const {
  share_batch(setup.training);
  setup.ranks = group.size();
  setup.tensor = settings.tensor.value_or(1);
  require_room_for_step(setup);
}

void Run::State::start_trainer(const std::optional<SafetensorsFile>& checkpoint) {
  require(steps_at_start <= parts->options.steps, "the run is already at step ", steps_at_start,
          ", past --steps ", parts->options.steps);
  trainer.emplace(parts->model, parts->training, parts->held_out, parts->options).skip_to(steps_at_start);
  if (task && checkpoint && member(progress, "recipe") != parts->recipe_fingerprint)
    note(
        "This program's schedule, parameter groups or frozen parameters are not those that the run had so "
        "far");
  if (checkpoint) explaining(cannot_resume(), [&] { restore_state(*checkpoint); });
  progress["data"] = parts->fingerprint;
  if (!task) return;
  progress["recipe"] = parts->recipe_fingerprint;
  // A mistake in the held-out batches would otherwise show only before the first checkpoint, and prevent it.
  explaining("the model cannot be evaluated on the held-out data",
             [&] { return loss_on(parts->held_out, 1); });
}

Settings Run::State::stored_settings(const std::optional<SafetensorsFile>& checkpoint) {
  if (!checkpoint) return Settings::load(folder.config_file());
  const auto& metadata = checkpoint->metadata();
  require(metadata.contains(kProgressKey) && metadata.contains(kSettingsKey),
          "it is a model, not a run's checkpoint; start from it with --init");
  progress = parse_json(metadata.at(kProgressKey));
  return Settings::from_json(metadata.at(kSettingsKey));
}

void Run::State::restore_state(const SafetensorsFile& checkpoint) {
  require(member(progress, "data") == parts->fingerprint,
          "the data is not what the run was trained on; to train its model on other data, start a run with "
          "--init");
  trainer->optimizer().load_state([&](const std::string& name, const Tensor& into) {
    checkpoint.read_into(join(kOptimizerPrefix, name), into);
  });
  summary.last.step = trainer->steps_done();
  first_loss = summary.last.train_loss = get<double>(progress, "train_loss");
  summary.best_step = get_or(progress, "best_step", 0);
  if (summary.best_step > 0) summary.best_val_loss = get<double>(progress, "best_val_loss");
}

void Run::State::find_best() {
  const auto recorded =
      summary.best_val_loss ? std::optional(Best{summary.best_step, *summary.best_val_loss}) : std::nullopt;
  const std::optional<Best> best = folder.read_best(recorded, notes());
  summary.best_step = best ? best->step : 0;
  summary.best_val_loss = best ? std::optional(best->val_loss) : std::nullopt;
}

const Prepared::Text& Run::State::text() const {
  if (!parts || !parts->text) fail("the run of a Task has no GPT and no text; use model()");
  return *parts->text;
}

const Dataset& Run::State::tokens_of(const BatchSource& source) const {
  text();  // throws for a Task
  const std::optional<Dataset>& tokens = source.text();
  if (!tokens) fail("a run on chats has examples instead of a text; use training_source()");
  return *tokens;
}

Run::Run(const Settings& given, Start start, RunHooks hooks, const Group& group)
    : state_(std::make_unique<State>(std::nullopt, given, start, std::move(hooks), group)) {}

Run::Run(const Task& task, const Settings& given, Start start, RunHooks hooks, const Group& group)
    : state_(std::make_unique<State>(task, given, start, std::move(hooks), group)) {}

Run::~Run() = default;

const SavedModel& Run::saved() const {
  const std::optional<SavedModel>& gpt = state_->text().gpt;
  if (!gpt) fail("the run's model is a speedrun model, which is no Gpt; use language_model()");
  return *gpt;
}

const Settings& Run::settings() const { return state_->settings; }
const Model& Run::model() const { return *state_->parts->model; }
const SavedLanguageModel& Run::language_model() const { return state_->text().saved; }
const BatchSource& Run::training_source() const { return state_->parts->training; }
const BatchSource& Run::held_out_source() const { return state_->parts->held_out; }
const Dataset& Run::training() const { return state_->tokens_of(training_source()); }
const Dataset& Run::held_out() const { return state_->tokens_of(held_out_source()); }
const std::vector<Path>& Run::data_files() const { return state_->parts->data_files; }
int Run::steps_done() const { return state_->trainer->steps_done(); }

}  // namespace ft
