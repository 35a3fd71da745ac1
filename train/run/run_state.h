// The inside of a Run. run.cpp sets it up, and run_training.cpp trains it.
#pragma once

#include "flashtape/train/inspect/step.h"
#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/run.h"
#include "flashtape/train/run/run_folder.h"
#include "flashtape/train/run/scoped_settings.h"
#include "flashtape/train/run/time_budget.h"
#include "flashtape/train/tasks/stored_run.h"

namespace ft {

struct Run::State {
  State(const Task& task, const Settings& given, Start start, RunHooks given_hooks, const Group& ranks);

  std::string cannot_resume() const { return "cannot resume from " + folder.checkpoint_file().string(); }
  std::function<void(const std::string&)> notes() const {
    return [this](const std::string& text) { note(text); };
  }
  StepSetup step_setup() const;
  std::string with_advice(const OutOfMemory& error) const;
  bool leads() const { return group.rank() == 0; }
  void note(const std::string& text) const {
    if (hooks.on_note && !text.empty()) hooks.on_note(text);
  }
  bool planned_to_stop();
  bool asked_to_stop() { return planned_to_stop() || (hooks.interrupted && hooks.interrupted()); }
  bool on_any_rank(bool condition) const { return group.sum(condition ? 1 : 0) > 0; }

  void claim(Start start, const Settings& given);
  detail::StoredRun open_for_resume(const Settings& given);
  void make_model(bool may_plan);
  void settle_length(const std::optional<detail::StoredRun>& stored);
  void restore_state(const detail::ModelFile& checkpoint);
  void check_own_parts(bool is_resumed);
  void find_best();

  void report_start();
  bool step();
  void correct_steps(TrainReport& report);
  bool keeps_earlier_run(bool checkpoint_is_due);
  TrainReport report(bool stop_is_planned);
  void finish_evaluation();
  double loss_on(const BatchSource& data, int batches) const;
  std::string sign_of_divergence(const TrainReport& report) const;
  void record(TrainReport& report, bool checkpoint_is_due, bool is_last);
  Safetensors checkpoint_of(const TrainReport& report);

  detail::Stopwatch clock;
  Group group;
  detail::RunFolder folder;
  RunHooks hooks;
  detail::Json progress = detail::Json::object();  // as the checkpoint has it
  Resolved resolved;                               // A run changes only its length.
  Settings& settings = resolved.settings;
  std::shared_ptr<Model> model;
  std::shared_ptr<const Model> with_objective;  // what the trainer gets
  std::optional<detail::TimeBudget> budget;     // of a run with `minutes`, while its steps may still change
  std::optional<Trainer> trainer;
  std::optional<detail::Metrics> metrics;  // on rank 0
  RunSummary summary;
  std::optional<double> first_loss;  // of the first step, or of the checkpoint that was resumed
  bool earlier_run_remains = false;  // in the folder, where no file may change yet
  bool config_is_written = false;
  bool stop_file_was_seen = false;
  double next_look_for_stop_file = 0;  // in seconds on the clock
};

}  // namespace ft
