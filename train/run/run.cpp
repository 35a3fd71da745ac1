#include "flashtape/train/run/run.h"

#include <sys/file.h>

#include <cstring>

#include "flashtape/train/data/corpus.h"
#include "flashtape/train/inspect/step.h"
#include "flashtape/train/optimizer_formulas.h"
#include "flashtape/train/run/ingredients.h"
#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/model_file.h"
#include "flashtape/train/run/settings_table.h"

namespace ft {
namespace {

using namespace detail;

constexpr const char* kConfigFile = "resolved-config.json";
constexpr const char* kSettingsKey = "flashtape.settings";
constexpr const char* kProgressKey = "flashtape.progress";
constexpr int kCheckpointEvery = 250;

// The system drops the lock when its process ends, however that happens.
File lock_folder(const Path& folder) {
  make_folder(folder);
  File lock(std::fopen((folder / kRunLock).c_str(), "ae"));
  if (!lock) fail("cannot write to ", folder.string(), ": ", std::strerror(errno));
  require(flock(fileno(lock.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, "another run is using ",
          folder.string(), "; stop it, or choose another --out");
  return lock;
}

// So that the run resumes from any working folder.
Settings with_absolute_paths(Settings settings) {
  const auto make_absolute = [](std::string& path) {
    path = std::filesystem::absolute(path.empty() ? "." : path).lexically_normal();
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

struct Run::State {
  void claim(Start start);
  void open_checkpoint(const SafetensorsFile& file);
  bool step();
  void save(const TrainReport& report);
  Json fingerprint() const { return {parts->training.fingerprint(), parts->held_out.fingerprint()}; }

  bool leads() const { return group.rank() == 0; }

  Group group;
  Path folder;
  Settings settings;
  RunHooks hooks;
  File lock;
  Json progress = Json::object();  // as the checkpoint has it
  std::optional<Ingredients> parts;
  std::optional<Trainer> trainer;
  RunSummary summary;
};

void Run::State::claim(Start start) {
  if (lock || !leads()) return;
  require(!holds_model(folder) || !present(folder / "config.json") || present(folder / kRunLock),
          folder.string(),
          " is a Hugging Face folder, whose weights a run would destroy; choose another --out");
  for (const std::string& path : settings.data.value_or(std::vector<std::string>())) {
    std::error_code ignored;
    require(!std::filesystem::equivalent(path, folder, ignored),
            "a run needs a folder of its own, not that of its data");
  }
  lock = lock_folder(folder);
  require(start != Start::fresh || !(holds_model(folder) || holds_model(folder / "best")), folder.string(),
          " already holds a model; pass --resume or --overwrite, or choose another --out");
}

Run::Run(const Settings& given, Start start, RunHooks hooks, const Group& group)
    : state_(std::make_unique<State>()) {
  State& s = *state_;
  if (!given.out) fail("a run needs a folder: name one with --out");
  s.folder = *given.out;
  s.group = group;
  s.hooks = s.leads() ? std::move(hooks) : RunHooks{.should_stop = hooks.should_stop};
  s.settings = with_absolute_paths(given);
  s.settings.out.reset();
  const Note note = [&](const std::string& text) {
    if (s.hooks.on_note && !text.empty()) s.hooks.on_note(text);
  };
  const std::string failure = "cannot resume from " + (s.folder / kModelFile).string();

  std::optional<SafetensorsFile> checkpoint;
  if (start == Start::resume) {
    require(present(s.folder / kModelFile) || present(s.folder / kConfigFile),
            "there is no run to resume in ", s.folder.string());
    s.claim(start);
    if (present(s.folder / kModelFile)) checkpoint.emplace(s.folder / kModelFile);
    const Settings stored = !checkpoint ? Settings::load(s.folder / kConfigFile) : explaining(failure, [&] {
      const auto& metadata = checkpoint->metadata();
      require(metadata.contains(kProgressKey) && metadata.contains(kSettingsKey),
              "it is a model, not a run's checkpoint; start from it with --init");
      s.progress = parse_json(metadata.at(kProgressKey));
      return Settings::from_json(metadata.at(kSettingsKey));
    });
    s.settings = resumed_settings(s.settings, stored, note);
    if (!checkpoint) note("The run has no checkpoint yet, so it starts again from its first step");
  }
  if (present(s.folder)) s.claim(start);  // early, since reading the data may take long

  const Settings::Compute compute = s.settings.apply();
  s.settings.dtype = name_of(compute.dtype);
  s.settings.checkpoint_every = s.settings.checkpoint_every.value_or(kCheckpointEvery);
  const LoadOptions load{compute.device, compute.dtype, parse_backend(s.settings.attention.value_or("fused")),
                         s.settings.dropout.value_or(0),
                         parse_recompute(s.settings.recompute.value_or("none"))};
  std::optional<SavedModel> resumed;
  if (checkpoint) resumed = explaining(failure, [&] { return restore(*checkpoint, load); });
  Ingredients& parts = s.parts.emplace(prepare(s.settings, load, std::move(resumed), note));
  parts.options.optimizer.group = group;
  const int step = explaining(failure, [&] { return get_or(s.progress, "step", 0); });
  require(step <= parts.options.steps, "the run is already at step ", step, ", past --steps ",
          parts.options.steps);
  s.trainer.emplace(parts.saved.model, parts.training, parts.held_out, parts.options).skip_to(step);
  if (checkpoint) explaining(failure, [&] { s.open_checkpoint(*checkpoint); });
  s.progress["data"] = s.fingerprint();
  s.claim(start);
  group.sum(0);  // no rank reads the folder once another may write to it
}

void Run::State::open_checkpoint(const SafetensorsFile& file) {
  require(member(progress, "data") == fingerprint(),
          "the data is not what the run was trained on; to train its model on other data, start a run with "
          "--init");
  trainer->optimizer().load_state([&](const std::string& name, const Tensor& into) {
    file.read_into(join(kOptimizerPrefix, name), into);
  });
  summary.last.train_loss = get<double>(progress, "train_loss");
  summary.best_step = get_or(progress, "best_step", 0);
  if (summary.best_step > 0) summary.best_val_loss = get<double>(progress, "best_val_loss");
}

bool Run::State::step() {
  try {
    return trainer->step();
  } catch (const OutOfMemory& error) {
    const Gpt& model = parts->saved.model;
    const StepSetup setup{model.config(), parts->options, model.device(), model.parameters().dtype()};
    if (group.size() > 1) throw;
    throw OutOfMemory(join(error.what(), "\n", flags_that_fit(setup, memory::limit(model.device()))));
  }
}

void Run::State::save(const TrainReport& report) {
  require(std::isfinite(squared_norm(parts->saved.model.parameters().flat().master).item()),
          "training diverged by step ", report.step,
          ": the size of the weights is not finite; try a lower learning rate");
  progress.update(
      {{"step", report.step}, {"train_loss", report.train_loss}, {"best_step", summary.best_step}});
  if (summary.best_val_loss) progress["best_val_loss"] = *summary.best_val_loss;
  const std::map<std::string, Tensor> optimizer = trainer->optimizer().state();
  if (!leads()) return;
  Safetensors file = contents_of(parts->saved);
  file.metadata.insert({{kSettingsKey, settings.to_json()}, {kProgressKey, to_text(progress)}});
  for (const auto& [name, view] : optimizer) file.tensors[join(kOptimizerPrefix, name)] = view;
  write_safetensors(folder / kModelFile, file);
  std::error_code ignored;
  if (summary.best_step == 0)
    std::filesystem::remove(folder / "best" / kModelFile, ignored);  // an earlier run's
}

RunSummary Run::train() {
  State& s = *state_;
  Trainer& trainer = *s.trainer;
  const auto asked = [&] { return s.hooks.should_stop && s.hooks.should_stop(trainer.steps_done()); };
  const auto stopping = [&] { return s.group.sum(asked() ? 1 : 0) > 0; };
  // A stop that was planned for this step lets its evaluation end. One that comes during it does not.
  bool stop = false;
  const auto on_evaluation = [&](const Evaluation& so_far) {
    if (s.hooks.on_evaluation) s.hooks.on_evaluation(so_far);
    return stop || !asked();
  };
  if (trainer.finished()) {
    const double train_loss = s.summary.last.train_loss;
    s.summary.last = trainer.report(on_evaluation);
    s.summary.last.train_loss = train_loss;
  }

  const int first = trainer.steps_done(), every = s.settings.checkpoint_every.value_or(0);
  // Another run's files all stay until this one has a checkpoint to replace them with, after its first step.
  const bool replaces = s.group.sum(s.leads() && first == 0 && holds_model(s.folder) ? 1 : 0) > 0;
  const auto write_config = [&] {
    if (s.leads()) write_small_file(s.folder / kConfigFile, s.settings.to_json());
  };
  stop = first > 0 && stopping();
  s.summary.last.step = first;
  if (!trainer.finished() && !stop && !replaces) write_config();
  std::optional<Metrics> metrics;  // opened once a step has worked, so that a failed start changes little
  while (!trainer.finished() && !stop) {
    const bool reports = s.step();
    stop = stopping();
    const bool saves = trainer.finished() || (every > 0 && trainer.steps_done() % every == 0);
    if (!reports && !saves && !stop) continue;
    const TrainReport& report = s.summary.last = trainer.report(on_evaluation);
    stop = stop || stopping();
    if (replaces && report.step == 1) s.save(report), write_config();
    if (s.leads()) (metrics ? *metrics : metrics.emplace(s.folder, first)).add(report);
    if (report.val_loss && *report.val_loss < s.summary.best_val_loss.value_or(INFINITY)) {
      if (s.leads()) save_model(s.folder / "best", s.parts->saved);
      s.summary.best_val_loss = report.val_loss;
      s.summary.best_step = report.step;
    }
    if (saves || stop) s.save(report);
    if (s.hooks.on_report && !trainer.finished() && !stop) s.hooks.on_report(report);
  }
  s.summary.finished = trainer.finished() && s.summary.last.val_loss;
  return s.summary;
}

Run::~Run() = default;
const Settings& Run::settings() const { return state_->settings; }
const SavedModel& Run::saved() const { return state_->parts->saved; }
const Dataset& Run::training() const { return state_->parts->training; }
const Dataset& Run::held_out() const { return state_->parts->held_out; }
int Run::steps_done() const { return state_->trainer->steps_done(); }

}  // namespace ft
