// Sets a run up: claims its folder, resolves its settings, and restores its checkpoint.
#include "flashtape/train/run/run.h"

#include "flashtape/core/files/output.h"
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
  if (settings.init) make_absolute(*settings.init);
  if (settings.tokenizer && !is_built_in_tokenizer(*settings.tokenizer)) make_absolute(*settings.tokenizer);
  return settings;
}

Settings resumed_settings(const Settings& given, const Settings& stored, const Note& note) {
  for_each_setting([&](const Setting& setting, auto field) {
    if (!(given.*field) || given.*field == stored.*field) return;
    const std::string name = setting.name, was = stored.*field ? to_text(Json(*(stored.*field))) : "unset";
    if (name == "preset" && !stored.preset && !stored.init && given.preset == "tiny") return;
    // The model's sizes are held against the model itself.
    const bool fixed = name == "init" || name == "tokenizer" || name == "preset" || name == "optimizer";
    require(!fixed, "a run cannot change its ", name, ", which is ", was);
    if (setting.kind == Setting::recipe || name == "seed" || name == "dtype")
      note(join("From here on, ", name, " is ", to_text(Json(*(given.*field))), " instead of ", was));
  });
  Settings settings = given.over(stored);
  settings.ring = given.ring;  // it goes with the launch
  return settings;
}

}  // namespace

void Run::State::claim(Start start) {
  if (folder.locked() || !leads()) return;
  const Path& path = folder.path();
  const bool is_new_to_us = !present(path / kRunLock);
  require(!is_new_to_us || !holds_model(path) || !present(path / "config.json"), path.string(),
          " is a Hugging Face folder, whose weights a run would destroy; choose another --out");
  require(!is_new_to_us || start != Start::fresh || folder.has_model() || !present(path / kMetricsFile),
          path.string(), " has a ", kMetricsFile,
          " that a run would replace; pass --overwrite, or choose another --out");
  for (const std::string& data : settings.data.value_or(std::vector<std::string>()))
    require(!same_file(data, path), "a run needs a folder of its own, not that of its data");
  folder.lock();
  require(start != Start::fresh || !folder.has_model(), path.string(),
          " already holds a model; pass --resume or --overwrite, or choose another --out");
}

Run::Run(const Settings& given, Start start, RunHooks hooks, const Group& group) {
  if (given.out.value_or("").empty()) fail("a run needs a folder: name one with --out");
  state_ = std::make_unique<State>(given.out.value_or(""), group);
  State& s = *state_;
  s.hooks = s.leads() ? std::move(hooks)
                      : RunHooks{.should_stop = hooks.should_stop, .interrupted = hooks.interrupted};
  s.settings = with_absolute_paths(given);
  s.settings.out.reset();
  const Note note = [&s](const std::string& text) { s.note(text); };
  const std::string failure = "cannot resume from " + s.folder.checkpoint_file().string();

  std::optional<SafetensorsFile> checkpoint;
  if (start == Start::resume) {
    require(s.folder.has_model() || present(s.folder.config_file()), "there is no run to resume in ",
            s.folder.path().string());
    s.claim(start);
    group.sum(0);  // the other ranks wait until the folder is in order
    checkpoint = s.folder.open_checkpoint(note);
    s.settings = resumed_settings(s.settings,
                                  explaining(failure, [&] { return s.stored_settings(checkpoint); }), note);
    if (!checkpoint) note("The run has no checkpoint, so it starts again from its first step");
  }
  if (present(s.folder.path())) s.claim(start);  // early, since reading the data may take long

  const Settings::Compute compute = s.settings.apply();
  note(describe_device_choice(s.settings));
  s.settings.dtype = name_of(compute.dtype);
  s.settings.checkpoint_every = s.settings.checkpoint_every.value_or(kCheckpointEvery);
  const LoadOptions load{compute.device, compute.dtype, parse_backend(s.settings.attention.value_or("fused")),
                         s.settings.dropout.value_or(0),
                         parse_recompute(s.settings.recompute.value_or("none"))};
  std::optional<SavedModel> resumed;
  if (checkpoint) resumed = explaining(failure, [&] { return restore(*checkpoint, load); });
  if (!checkpoint) s.progress["data_rules"] = DataRules::current;
  const DataRules rules = s.progress.contains("data_rules") ? DataRules::current : DataRules::first_release;
  Ingredients& parts = s.parts.emplace(prepare(s.settings, load, std::move(resumed), rules, note));
  require_apart(s.folder.files(), parts.data_files);
  parts.options.optimizer.group = group;
  const int step = explaining(failure, [&] { return get_or(s.progress, "step", 0); });
  require(step <= parts.options.steps, "the run is already at step ", step, ", past --steps ",
          parts.options.steps);
  s.trainer.emplace(parts.saved.model, parts.training, parts.held_out, parts.options).skip_to(step);
  if (checkpoint) explaining(failure, [&] { s.restore_state(*checkpoint); });
  s.progress["data"] = s.fingerprint();
  s.claim(start);
  if (start == Start::resume && s.leads()) s.find_best();
  if (s.leads()) s.metrics.emplace(s.folder.path(), step);
  // This also makes every rank finish reading the folder before rank 0 writes to it.
  s.earlier_run_remains = s.on_any_rank(start == Start::overwrite && s.leads() && s.folder.has_model());
  if (s.earlier_run_remains) s.folder.require_replaceable();
  if (s.earlier_run_remains)
    note("The run in " + s.folder.path().string() + " stays until this one has an evaluated checkpoint");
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
  require(member(progress, "data") == fingerprint(),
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
  const std::optional<Best> best =
      folder.read_best(recorded, [this](const std::string& text) { note(text); });
  summary.best_step = best ? best->step : 0;
  summary.best_val_loss = best ? std::optional(best->val_loss) : std::nullopt;
}

Run::~Run() = default;
const Settings& Run::settings() const { return state_->settings; }
const SavedModel& Run::saved() const { return state_->parts->saved; }
const Dataset& Run::training() const { return state_->parts->training; }
const Dataset& Run::held_out() const { return state_->parts->held_out; }
const std::vector<Path>& Run::data_files() const { return state_->parts->data_files; }
int Run::steps_done() const { return state_->trainer->steps_done(); }

}  // namespace ft
