// A training run that lives in a folder:
//   model.safetensors            the last checkpoint: a saved model, the optimiser's state and the settings
//   previous/model.safetensors   the checkpoint before it
//   best/model.safetensors       the model with the lowest validation loss
//   lora-base/                   with LoRA, the base model or its path
//   resolved-config.json, metrics.jsonl, and a TensorBoard event file
// If a file named STOP appears in the folder, the run saves, removes that file, and stops.
#pragma once

#include <chrono>
#include <memory>

#include "flashtape/train/run/saved_model.h"
#include "flashtape/train/run/settings.h"
#include "flashtape/train/task.h"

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
  // Locks the folder `given.out`, and prepares the data, the tokenizer and the model. With a group, every
  // rank constructs a Run, but only rank 0 writes files and calls the reporting hooks.
  explicit Run(const Settings& given, Start start = Start::fresh, RunHooks hooks = {},
               const Group& group = {});
  // Sets up a run for a model and data of your own. The settings override the task's recipe, and `given.init`
  // names weights to load.
  Run(const Task& task, const Settings& given, Start start = Start::fresh, RunHooks hooks = {},
      const Group& group = {});
  ~Run();

  // Trains until the last step, or until a hook stops it. If the run diverges or the disk is full, it throws,
  // and the last checkpoint is kept.
  RunSummary train();

  const Settings& settings() const;  // with the defaults filled in
  const Model& model() const;
  const BatchSource& training_source() const;
  const BatchSource& held_out_source() const;
  // The next four throw for a Task's run. saved() also throws if the model is not a Gpt, and training() and
  // held_out() also throw if the data is chats.
  const SavedModel& saved() const;
  const SavedLanguageModel& language_model() const;
  const Dataset& training() const;
  const Dataset& held_out() const;
  // The training and validation files, and the paths of the tokenizers beside any token files.
  const std::vector<std::filesystem::path>& data_files() const;
  int steps_done() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ft
