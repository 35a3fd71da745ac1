// The inside of a Run. run.cpp sets it up, and run_training.cpp trains it.
#pragma once

#include "flashtape/train/inspect/step.h"
#include "flashtape/train/run/adapter_file.h"
#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/run_folder.h"
#include "flashtape/train/run/scoped_settings.h"

namespace ft {
namespace detail {

constexpr int kCheckpointEvery = 250;  // by default

}  // namespace detail

struct Run::State {
  State(std::optional<Task> own_task, const Settings& given, Start start, RunHooks given_hooks,
        const Group& ranks);

  std::string cannot_resume() const { return "cannot resume from " + folder.checkpoint_file().string(); }
  detail::Note notes() const {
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
  const detail::Prepared::Text& text() const;
  const Dataset& tokens_of(const BatchSource& source) const;

  void claim(Start start);
  std::optional<SafetensorsFile> open_for_resume();
  detail::Prepared prepare(const std::optional<SafetensorsFile>& checkpoint);
  void prepare_and_resolve_length(const std::optional<SafetensorsFile>& checkpoint);
  void share_batch(TrainOptions& options) const;
  void require_room(StepSetup setup) const;
  void require_same_init();
  void start_trainer(const std::optional<SafetensorsFile>& checkpoint);
  Settings stored_settings(const std::optional<SafetensorsFile>& checkpoint);
  void restore_state(const SafetensorsFile& checkpoint);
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
  std::optional<Task> task;
  Group group;
  detail::RunFolder folder;
  Settings settings;
  RunHooks hooks;
  detail::Json progress = detail::Json::object();  // as the checkpoint has it
  Settings stored;                                 // likewise
  Settings as_given;
  std::optional<detail::Prepared> parts;
  std::optional<detail::KeptBase> base;      // of an adapter
  std::optional<detail::TimeBudget> budget;  // of a run with `minutes`, while its steps may still change
  std::optional<Trainer> trainer;
  std::optional<detail::Metrics> metrics;  // on rank 0
  RunSummary summary;
  std::optional<double> first_loss;  // of the first step, or of the checkpoint that was resumed
  int steps_at_start = 0;
  bool earlier_run_remains = false;  // in the folder, where no file may change yet
  bool config_is_written = false;
  bool stop_file_was_seen = false;
  double next_look_for_stop_file = 0;  // in seconds on the clock
};

}  // namespace ft
