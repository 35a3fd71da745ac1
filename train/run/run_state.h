// The inside of a Run. run.cpp sets it up, and run_training.cpp trains it.
#pragma once

#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/run_folder.h"

namespace ft {
namespace detail {

constexpr const char* kSettingsKey = "flashtape.settings";
constexpr const char* kProgressKey = "flashtape.progress";
constexpr int kCheckpointEvery = 250;  // by default

}  // namespace detail

struct Run::State {
  State(const detail::Path& out, const Group& ranks) : group(ranks), folder(out) {}

  bool leads() const { return group.rank() == 0; }
  void note(const std::string& text) const {
    if (hooks.on_note && !text.empty()) hooks.on_note(text);
  }
  bool planned_to_stop() const { return hooks.should_stop && hooks.should_stop(trainer->steps_done()); }
  bool asked_to_stop() const { return planned_to_stop() || (hooks.interrupted && hooks.interrupted()); }
  bool on_any_rank(bool condition) const { return group.sum(condition ? 1 : 0) > 0; }
  detail::Json fingerprint() const { return {parts->training.fingerprint(), parts->held_out.fingerprint()}; }

  void claim(Start start);
  Settings stored_settings(const std::optional<SafetensorsFile>& checkpoint);
  void restore_state(const SafetensorsFile& checkpoint);
  void find_best();

  bool step();
  bool keeps_earlier_run(bool checkpoint_is_due) const;
  TrainReport report(bool stop_is_planned);
  void finish_evaluation();
  double loss_on(const Dataset& data, int batches) const;
  std::string sign_of_divergence(const TrainReport& report) const;
  void record(TrainReport& report, bool checkpoint_is_due, bool is_last);
  Safetensors checkpoint_of(const TrainReport& report);

  Group group;
  detail::RunFolder folder;
  Settings settings;
  RunHooks hooks;
  detail::Json progress = detail::Json::object();  // as the checkpoint has it
  std::optional<detail::Ingredients> parts;
  std::optional<Trainer> trainer;
  std::optional<detail::Metrics> metrics;  // on rank 0
  RunSummary summary;
  std::optional<double> first_loss;  // of the first step, or of the checkpoint that was resumed
  bool earlier_run_remains = false;  // in the folder, where no file may change yet
  bool config_is_written = false;
};

}  // namespace ft
