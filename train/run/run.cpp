// Sets a run up: claims its folder, resolves its task, and restores its checkpoint.
#include "flashtape/train/run/run.h"

#include "flashtape/core/files/output.h"
#include "flashtape/train/layout.h"
#include "flashtape/train/run/run_state.h"

namespace ft {
namespace {

using namespace detail;

std::string to_words(const AdamWRule& rule) {
  return join("AdamW ", rule.beta1, ' ', rule.beta2, ' ', rule.epsilon);
}
std::string to_words(const MuonRule& rule) {
  return join("Muon ", rule.momentum, ' ', rule.scale, ' ', rule.iterations, ' ', rule.even_rows, ' ',
              rule.momentum_warmup);
}
std::string to_words(const SparseRmsRule& rule) { return join("Sparse RMS ", rule.beta, ' ', rule.epsilon); }
std::string to_words(const SgdRule& rule) { return join("SGD ", rule.momentum, ' ', rule.nesterov); }

// Of the schedule's shape, which parameters are frozen, and the group of each of the others.
uint32_t fingerprint_of(const TrainOptions& recipe, const Parameters& parameters) {
  std::string text;
  for (int step = 1; step <= 100 && recipe.schedule; step += 9)
    text += join(recipe.schedule(step, {1, 100, 10, 0.1}), ' ');
  const std::vector<ParameterGroup>& groups = recipe.optimizer.parameter_groups;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.frozen()) continue;
    text += entry.name;
    const auto group =
        std::ranges::find_if(groups, [&](const ParameterGroup& each) { return each.parameters(entry); });
    if (group == groups.end()) continue;
    text += join(' ', group->rate_scale, ' ', group->weight_decay.value_or(-1), ' ');
    if (const std::optional<UpdateRule>& rule = group->rule)
      text += std::visit([](const auto& settings) { return to_words(settings); }, *rule);
  }
  return crc32c(text.data(), text.size());
}

// The stretches of a run that is resumed at `step` with a total of `steps`, and had the settings `stored`.
std::vector<int> stretches_from_here(const Settings& stored, int step, int steps) {
  std::vector<int> stretches = stored.stretches.value_or(std::vector<int>());
  int length = stored.steps.value_or(steps);
  if (length == steps) return stretches;
  // A run that repeats another has the changes that are still to come too.
  for (; stretches.size() >= 2 && stretches.end()[-2] > step; stretches.resize(stretches.size() - 2))
    length = stretches.back();
  if (step < length) stretches.insert(stretches.end(), {step, length});
  stretches.insert(stretches.end(), {step, step});
  return stretches;
}

}  // namespace

Run::State::State(const Task& task, const Settings& given, Start start, RunHooks given_hooks,
                  const Group& ranks)
    : clock(given_hooks.started.value_or(Stopwatch::Clock::now())),
      group(ranks),
      folder(given.out.value_or("")) {
  require(!folder.path().empty(), "a run needs a folder: name one with --out");
  hooks = leads() ? std::move(given_hooks)
                  : RunHooks{.should_stop = given_hooks.should_stop, .interrupted = given_hooks.interrupted};
  if (given.timeout) Group::set_time_limit(*given.timeout);  // before the first wait
  const std::optional<StoredRun> stored =
      start == Start::resume ? std::optional(open_for_resume(given)) : std::nullopt;
  const bool has_checkpoint = stored && stored->checkpoint;
  if (present(folder.path())) claim(start, given);

  const Settings process = stored ? given.over(stored->settings) : given;
  const ScopedSettings applied(process);
  note(process.device_note());
  resolved = resolve(task, given,
                     {.on_note = notes(),
                      .on_progress = hooks.on_progress,
                      .group = group,
                      .started = clock.start(),
                      .resumed = stored ? &*stored : nullptr});
  require_apart(folder.files(), resolved.data_files);
  const bool has_own_code = task.model || task.training.defined() || task.objective.loss;
  make_model(/*may_plan=*/!has_own_code);  // A user's code may not bear a dry run.
  // It has the checkpoint open, which would keep that on the disk after it has been replaced.
  if (has_checkpoint) resolved.task.model = nullptr;
  settle_length(stored);
  const TrainOptions& recipe = resolved.task.recipe;
  if (!has_checkpoint && !given.warmup && recipe.warmup_steps > recipe.steps)
    note(join("The run ends within its warm-up of ", recipe.warmup_steps, " steps; --warmup shortens that"));

  trainer.emplace(with_objective, resolved.task.training, resolved.task.held_out, recipe)
      .skip_to(stored ? stored->step : 0);
  // At the task's own context, so that --context does not make the data look changed.
  const Json fingerprint{resolved.task.training.fingerprint(task.recipe.context),
                         resolved.task.held_out.fingerprint(task.recipe.context)};
  require(!has_checkpoint || member(progress, "data") == fingerprint, cannot_resume(),
          ": the data is not what the run was trained on; to train its model on other data, start a run with "
          "--init");
  progress["data"] = fingerprint;
  if (has_checkpoint) explaining(cannot_resume(), [&] { restore_state(*stored->checkpoint); });
  if (has_own_code) check_own_parts(has_checkpoint);

  claim(start, given);
  if (start == Start::resume && leads()) find_best();
  if (leads()) metrics.emplace(folder.path(), trainer->steps_done(), clock);
  // This also makes every rank finish reading the folder before rank 0 writes to it.
  earlier_run_remains = on_any_rank(start == Start::overwrite && leads() && folder.has_model());
  if (!earlier_run_remains) return;
  folder.require_replaceable();
  note("The run in " + folder.path().string() + " stays until this one has an evaluated checkpoint");
}

// Locks the folder, once. That happens as early as it can, but a new folder is made only when nothing else
// can fail.
void Run::State::claim(Start start, const Settings& given) {
  if (folder.locked() || !leads()) return;
  const Path& path = folder.path();
  if (!present(path / kRunLock)) {
    require_no_other_model(path, folder.has_model());
    require(start != Start::fresh || folder.has_model() || !present(path / kMetricsFile), path.string(),
            " has a ", kMetricsFile, " that a run would replace; pass --overwrite, or choose another --out");
  }
  for (const std::string& data : given.data.value_or(std::vector<std::string>()))
    require(!same_file(data, path), "a run needs a folder of its own, not that of its data");
  folder.lock();
  require(start != Start::fresh || !folder.has_model(), path.string(),
          " already holds a model; pass --resume or --overwrite, or choose another --out");
  folder.remove_stop_file();  // That was a request to an earlier run.
}

StoredRun Run::State::open_for_resume(const Settings& given) {
  require(folder.has_model() || present(folder.config_file()), "there is no run to resume in ",
          folder.path().string());
  claim(Start::resume, given);
  group.sum(0);  // the other ranks wait until the folder is in order
  const std::optional<SafetensorsFile> file = folder.open_checkpoint(notes());
  if (!file) note("The run has no checkpoint, so it starts again from its first step");
  return explaining(cannot_resume(), [&]() -> StoredRun {
    if (!file) return {Settings::load(folder.config_file())};
    require(file->metadata().contains(kProgressKey) && file->metadata().contains(kSettingsKey),
            "it is a model, not a run's checkpoint; start from it with --init");
    const ModelFile checkpoint(*file, folder.path());
    progress = parse_json(checkpoint.metadata.at(kProgressKey));
    return {Settings::from_json(checkpoint.metadata.at(kSettingsKey)), get_or(progress, "step", 0),
            checkpoint, cannot_resume()};
  });
}

StepSetup Run::State::step_setup() const {
  StepSetup setup = StepSetup::of(resolved.task, resolved.compute.device, resolved.compute.dtype);
  setup.ranks = group.size();
  setup.tensor = settings.tensor.value_or(1);
  return setup;
}

void Run::State::make_model(bool may_plan) {
  Task& task = resolved.task;
  const Group tensor_ranks = tensor_ranks_of(group, settings.tensor.value_or(1));
  if (may_plan) require_room_for_step(step_setup());
  model = task.make_model({resolved.compute.device, resolved.compute.dtype, task.recipe.context},
                          task.recipe.seed);
  model->split_over(tensor_ranks);
  with_objective = task.with_objective(model);
  task.recipe.context = context_for(*model, task.recipe.context);
  task.recipe.optimizer.group = group;
}

// Counts the steps that fit `minutes`, and lets the schedule of a resumed run go on from where it is.
void Run::State::settle_length(const std::optional<StoredRun>& stored) {
  TrainOptions& recipe = resolved.task.recipe;
  const int steps_done = stored ? stored->step : 0;
  if (settings.minutes) {
    try {
      budget.emplace(Deadline{*settings.minutes, clock, group}, resolved.compute.device)
          .fit(with_objective, resolved, steps_done, notes());
    } catch (const OutOfMemory& error) {  // The budget times real steps.
      throw OutOfMemory(with_advice(error));
    }
  }
  require(steps_done <= recipe.steps, "the run is already at step ", steps_done, ", past --steps ",
          recipe.steps);
  const bool goes_on_from_stored = stored && (stored->checkpoint || settings.steps == stored->settings.steps);
  if (settings.stretches || !goes_on_from_stored) return;
  recipe.stretches = stretches_from_here(stored->settings, steps_done, recipe.steps);
  if (!recipe.stretches.empty()) settings.stretches = recipe.stretches;
}

// For what the user's program gives a run, and no setting stores.
void Run::State::check_own_parts(bool is_resumed) {
  const uint32_t fingerprint = fingerprint_of(resolved.task.recipe, model->parameters());
  if (is_resumed && member(progress, "recipe") != fingerprint)
    note(
        "This program's schedule, parameter groups or frozen parameters are not those that the run had so "
        "far");
  progress["recipe"] = fingerprint;
  // A mistake in the held-out batches would otherwise show only before the first checkpoint, and prevent it.
  explaining("the model cannot be evaluated on the held-out data",
             [&] { return loss_on(resolved.task.held_out, 1); });
}

void Run::State::restore_state(const ModelFile& checkpoint) {
  trainer->optimizer().load_state([&](const std::string& name, const Tensor& into) {
    checkpoint.tensors.read_into(join(kOptimizerPrefix, name), into);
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

Run::Run(const Task& task, const Settings& given, Start start, RunHooks hooks, const Group& group)
    : state_(std::make_unique<State>(task, given, start, std::move(hooks), group)) {}

Run::~Run() = default;

const Task& Run::task() const { return state_->resolved.task; }
const Settings& Run::settings() const { return state_->settings; }
const Model& Run::model() const { return *state_->model; }
const std::vector<Path>& Run::data_files() const { return state_->resolved.data_files; }
int Run::steps_done() const { return state_->trainer->steps_done(); }

}  // namespace ft
