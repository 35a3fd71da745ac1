// A training run that lives in a folder:
//   model.safetensors            the last checkpoint: a saved model, the optimiser's state and the settings
//   previous/model.safetensors   the checkpoint before it
//   best/model.safetensors       the model with the lowest validation loss
//   resolved-config.json, metrics.jsonl, and a TensorBoard event file
// If a file named STOP appears in the folder, the run saves, removes that file, and stops.
#pragma once

#include <chrono>
#include <memory>

#include "flashtape/train/tasks/resolve.h"

namespace ft {

// What a Run does with a folder that already holds a model.
enum class Start : uint8_t {
  fresh,      // throws
  overwrite,  // replaces it, once the new run has an evaluated checkpoint that has not diverged
  resume,     // continues it exactly, with its stored settings except where new ones are given
};

struct RunHooks {
  std::function<void(const std::string&)> on_note{};  // messages for the user, such as a skipped file
  std::function<void(const TrainReport&)> on_report{};
  std::function<void(const Evaluation&)> on_evaluation{};
  std::function<bool(int step)> should_stop{};  // called after each step; if true, the run saves and returns
  // Like should_stop, for an unplanned stop such as Ctrl-C. If it comes early in a run that is to overwrite
  // another, nothing is saved, and the earlier run is kept.
  std::function<bool()> interrupted{};
  // The time from which Settings::minutes and the metrics' seconds count. By default, it is when the Run is
  // constructed.
  std::optional<std::chrono::steady_clock::time_point> started{};
  std::function<void(const std::string&)>
      on_progress{};  // lines that replace one another, while data is read
};

struct RunSummary {
  TrainReport last;
  std::optional<double> best_val_loss{};
  int best_step = 0;
  bool finished = false;
  bool kept_earlier_run = false;  // whether it was interrupted before it replaced the run it was to overwrite
};

// The settings' seed, thread count, memory limit and determinism apply only during the constructor and
// train().
class Run {
 public:
  // Locks the folder `given.out`, resolves the task, and makes its model. The settings override the task's
  // recipe, and give what the task leaves out. With a group, every rank constructs a Run, but only rank 0
  // writes files and calls the reporting hooks.
  Run(const Task& task, const Settings& given, Start start = Start::fresh, RunHooks hooks = {},
      const Group& group = {});
  // Runs the empty task, as `flashtape train` does.
  explicit Run(const Settings& given, Start start = Start::fresh, RunHooks hooks = {},
               const Group& group = {})
      : Run(Task(), given, start, std::move(hooks), group) {}
  ~Run();

  // Trains until the last step, or until a hook stops it. If the run diverges or the disk is full, it throws,
  // and the last checkpoint is kept.
  RunSummary train();

  // These two are resolved: they have the defaults filled in. A resumed run's task has no `model`.
  const Task& task() const;
  const Settings& settings() const;
  const Model& model() const;
  // The training and validation files, and the paths of the tokenizers beside any token files.
  const std::vector<std::filesystem::path>& data_files() const;
  int steps_done() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ft
