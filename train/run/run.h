// A training run that lives in a folder:
//   model.safetensors            the last checkpoint: a saved model, the optimiser's state and the settings
//   previous/model.safetensors   the checkpoint before it
//   best/model.safetensors       the model with the lowest held-out loss
//   resolved-config.json, metrics.jsonl, and a TensorBoard event file
#pragma once

#include <chrono>
#include <memory>

#include "flashtape/train/run/saved_model.h"
#include "flashtape/train/run/settings.h"
#include "flashtape/train/task.h"

namespace ft {

enum class Start : uint8_t {
  fresh,      // refuses a folder that holds a model
  overwrite,  // replaces it, once the new run has an evaluated checkpoint that has not diverged
  resume,     // continues it exactly, with its own settings but for those that are given
};

struct RunHooks {
  std::function<void(const std::string&)> on_note{};  // what a person should know: a skipped file, say
  std::function<void(const TrainReport&)> on_report{};
  std::function<void(const Evaluation&)> on_evaluation{};
  std::function<bool(int step)> should_stop{};  // asked after each step; then the run saves and returns
  // The same for a stop that was not planned, as by Ctrl-C. Early in a run that is to overwrite another, such
  // a stop saves nothing, and the other run stays.
  std::function<bool()> interrupted{};
  // When the run's `minutes` and its metrics' seconds begin. By default, that is when the Run is made.
  std::optional<std::chrono::steady_clock::time_point> started{};
};

struct RunSummary {
  TrainReport last;
  std::optional<double> best_val_loss{};
  int best_step = 0;
  bool finished = false;
  bool kept_earlier_run = false;  // it was interrupted before it had replaced that
};

// The seed, threads, memory limit and determinism of its settings hold only while its constructor and train()
// run.
class Run {
 public:
  // Locks the folder `given.out`, and makes ready the data, the tokenizer and the model.
  // With a group, every rank makes a Run; only rank 0 writes, and calls the hooks that report.
  explicit Run(const Settings& given, Start start = Start::fresh, RunHooks hooks = {},
               const Group& group = {});
  // The same for a model and data of your own. The settings change the task's recipe, and `init` names
  // weights to load.
  Run(const Task& task, const Settings& given, Start start = Start::fresh, RunHooks hooks = {},
      const Group& group = {});
  ~Run();

  // If the run diverges or the disk is full, it throws and the last checkpoint stays.
  RunSummary train();

  const Settings& settings() const;  // resolved
  const Model& model() const;
  const BatchSource& training_source() const;
  const BatchSource& held_out_source() const;
  // These four throw for the run of a Task, the first also for a model that is no Gpt, and the last two for
  // chats.
  const SavedModel& saved() const;
  const SavedLanguageModel& language_model() const;
  const Dataset& training() const;
  const Dataset& held_out() const;
  const std::vector<std::filesystem::path>& data_files() const;  // of both, with their tokenizers
  int steps_done() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ft
