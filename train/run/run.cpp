#include "flashtape/train/run/run.h"

#include <cmath>

#include "flashtape/models/files/output.h"
#include "flashtape/train/inspect/step.h"
#include "flashtape/train/optimizer_formulas.h"
#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/run_folder.h"
#include "flashtape/train/run/settings_table.h"

namespace ft {
namespace {

using namespace detail;

constexpr const char* kSettingsKey = "flashtape.settings";
constexpr const char* kProgressKey = "flashtape.progress";
constexpr int kCheckpointEvery = 250;
constexpr double kLargestWeightSize = 1000;  // as a root mean square; that of a trained model is under 1
constexpr int kFirstEvaluationBatches =
    100;  // as many as the Trainer takes between the first step and the last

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

struct Run::State {
  State(const Path& out, const Group& ranks) : group(ranks), folder(out) {}

  bool leads() const { return group.rank() == 0; }
  void note(const std::string& text) const {
    if (hooks.on_note && !text.empty()) hooks.on_note(text);
  }
  bool asked_to_stop() const { return hooks.should_stop && hooks.should_stop(trainer->steps_done()); }
  bool on_any_rank(bool condition) const { return group.sum(condition ? 1 : 0) > 0; }
  Json fingerprint() const { return {parts->training.fingerprint(), parts->held_out.fingerprint()}; }

  void claim(Start start);
  Settings stored_settings(const std::optional<SafetensorsFile>& checkpoint);
  void restore_state(const SafetensorsFile& checkpoint);
  void find_best();

  bool step();
  TrainReport report(bool stop_is_planned);
  void finish_evaluation();
  double loss_on(const Dataset& data, int batches) const;
  std::string sign_of_divergence(const TrainReport& report) const;
  void record(TrainReport& report, bool checkpoint_is_due, bool is_last);
  Safetensors checkpoint_of(const TrainReport& report);

  Group group;
  RunFolder folder;
  Settings settings;
  RunHooks hooks;
  Json progress = Json::object();  // as the checkpoint has it
  std::optional<Ingredients> parts;
  std::optional<Trainer> trainer;
  std::optional<Metrics> metrics;  // on rank 0
  RunSummary summary;
  std::optional<double> first_loss;  // of the first step, or of the checkpoint that was resumed
  bool replacing = false;            // the folder still holds another run, none of whose files may change yet
  bool config_is_written = false;
};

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
  s.hooks = s.leads() ? std::move(hooks) : RunHooks{.should_stop = hooks.should_stop};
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
  s.replacing = s.on_any_rank(start == Start::overwrite && s.leads() && s.folder.has_model());
  if (s.replacing)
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

// A request to stop that comes during an evaluation cuts it short, and a resume then does it again. But a
// stop that was planned for this step lets it end, and so does a run that must be evaluated before it can
// replace another.
TrainReport Run::State::report(bool stop_is_planned) {
  return trainer->report([&](const Evaluation& so_far) {
    if (hooks.on_evaluation) hooks.on_evaluation(so_far);
    return stop_is_planned || replacing || !asked_to_stop();
  });
}

// At the start of a resume: does the evaluation that a stop cut short, or that the summary of a finished run
// needs.
void Run::State::finish_evaluation() {
  const bool was_cut_short = progress.contains("evaluation_is_due");
  if (!was_cut_short && !trainer->finished()) return;
  const double train_loss = summary.last.train_loss;
  TrainReport& last = summary.last = report(false);
  last.train_loss = train_loss;
  // The first release did not mark its checkpoints, so there a best/ that is behind is the only sign.
  const bool best_is_behind =
      summary.best_step != last.step && last.val_loss < summary.best_val_loss.value_or(INFINITY);
  if (!last.val_loss || !on_any_rank(was_cut_short || (leads() && best_is_behind))) return;
  if (std::optional<TrainReport> row = metrics ? metrics->take_last(last.step) : std::nullopt) {
    row->val_loss = last.val_loss;
    last = *row;
  }
  record(last, true, trainer->finished());
  if (hooks.on_report && !trainer->finished()) hooks.on_report(last);
}

double Run::State::loss_on(const Dataset& data, int batches) const {
  const TrainOptions& options = parts->options;
  const auto on_progress = [&](const Evaluation& so_far) {
    if (hooks.on_evaluation && batches > 1) hooks.on_evaluation(so_far);
    return true;
  };
  return evaluate(parts->saved.model, data,
                  {options.batch, options.context, int64_t{batches} * options.batch, on_progress,
                   options.document_start, group})
      .loss;
}

// Every model is checked before it is saved: by the step's held-out loss, or if it has none, on one held-out
// batch. A model that has only overfitted still does well on its training data. Returns "" for a model that
// is worth saving.
std::string Run::State::sign_of_divergence(const TrainReport& report) const {
  const Gpt& model = parts->saved.model;
  const Tensor& weights = model.parameters().flat().master;
  const double weight_size = std::sqrt(squared_norm(weights).item() / static_cast<double>(weights.numel()));
  require(std::isfinite(weight_size), "training diverged by step ", report.step,
          ": the size of the weights is not finite; try a lower learning rate");
  // Such weights overflow the norms, which then give zeros. The loss is that of guessing, and would pass.
  if (weight_size > kLargestWeightSize) return join("the weights have a root mean square of ", weight_size);

  const double guessing = std::log(model.config().vocab),
               most = 2 * std::max(guessing, first_loss.value_or(0));
  const double held_out = report.val_loss ? *report.val_loss : loss_on(parts->held_out, 1);
  if (held_out <= most || loss_on(parts->training, 1) <= most) return "";
  return join("the held-out loss is ", held_out, ", where guessing would give ", guessing);
}

// Logs a report, and saves what is due. After the last report there must be a checkpoint.
void Run::State::record(TrainReport& report, bool checkpoint_is_due, bool is_last) {
  if (!first_loss) first_loss = report.train_loss;
  const bool saves_something = checkpoint_is_due || report.val_loss;
  const std::string divergence = saves_something ? sign_of_divergence(report) : "";
  const bool replaces = replacing && saves_something && divergence.empty();
  if (replaces && !report.val_loss) report.val_loss = loss_on(parts->held_out, kFirstEvaluationBatches);
  if (metrics) metrics->add(report);
  if (metrics && !replacing) metrics->publish();
  if (!divergence.empty()) {
    require(!is_last, "training diverged by step ", report.step, ": ", divergence,
            "; try a lower learning rate");
    return note(join("Step ", report.step, " is not saved, since it has diverged: ", divergence));
  }

  const bool is_best = report.val_loss && *report.val_loss < summary.best_val_loss.value_or(INFINITY);
  if (is_best) {
    summary.best_step = report.step;
    summary.best_val_loss = report.val_loss;
  }
  std::optional<Safetensors> checkpoint;
  if (checkpoint_is_due || replaces) checkpoint = checkpoint_of(report);  // every rank has a share in this
  replacing = replacing && !replaces;
  if (!metrics) return;

  std::optional<Transaction> whole_folder;
  if (replaces) whole_folder.emplace(folder.checkpoint_file());
  if (is_best) folder.write_best(parts->saved, {report.step, report.val_loss.value_or(0)});
  if (checkpoint) folder.write_checkpoint(*checkpoint);
  if (checkpoint && !std::exchange(config_is_written, true)) folder.write_config(settings);
  if (whole_folder) {
    folder.remove_previous_checkpoint();
    metrics->publish();
    whole_folder->commit();
  }
}

Safetensors Run::State::checkpoint_of(const TrainReport& report) {
  progress.update(
      {{"step", report.step}, {"train_loss", report.train_loss}, {"best_step", summary.best_step}});
  if (summary.best_val_loss) progress["best_val_loss"] = *summary.best_val_loss;
  progress.erase("evaluation_is_due");
  if (trainer->evaluates() && !report.val_loss) progress["evaluation_is_due"] = true;
  Safetensors file = contents_of(parts->saved);
  file.metadata.insert({{kSettingsKey, settings.to_json()}, {kProgressKey, to_text(progress)}});
  for (const auto& [name, tensor] : trainer->optimizer().state())
    file.tensors[join(kOptimizerPrefix, name)] = tensor;
  return file;
}

RunSummary Run::train() {
  State& s = *state_;
  const Trainer& trainer = *s.trainer;
  const int every = s.settings.checkpoint_every.value_or(0);
  const bool is_new = trainer.steps_done() == 0;
  if (!is_new) s.finish_evaluation();
  // With these settings, a run that dies before its first checkpoint can start again.
  if (is_new && !s.replacing && s.leads()) s.folder.write_config(s.settings);

  bool stop = !is_new && s.on_any_rank(s.asked_to_stop());
  while (!trainer.finished() && !stop) {
    const bool report_is_due = s.step();
    stop = s.on_any_rank(s.asked_to_stop());
    const bool checkpoint_is_due = every > 0 && trainer.steps_done() % every == 0;
    if (!report_is_due && !checkpoint_is_due && !stop) continue;
    TrainReport& report = s.summary.last = s.report(stop);
    stop = stop || s.on_any_rank(s.asked_to_stop());
    const bool is_last = stop || trainer.finished();
    s.record(report, checkpoint_is_due || is_last, is_last);
    if (s.hooks.on_report && !is_last) s.hooks.on_report(report);
  }
  s.summary.finished = trainer.finished() && s.summary.last.val_loss;
  return s.summary;
}

Run::~Run() = default;
const Settings& Run::settings() const { return state_->settings; }
const SavedModel& Run::saved() const { return state_->parts->saved; }
const Dataset& Run::training() const { return state_->parts->training; }
const Dataset& Run::held_out() const { return state_->parts->held_out; }
const std::vector<Path>& Run::data_files() const { return state_->parts->data_files; }
int Run::steps_done() const { return state_->trainer->steps_done(); }

}  // namespace ft
