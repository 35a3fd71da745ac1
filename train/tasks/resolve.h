// resolve(), which fills in all that a task and its settings leave open. A Run calls it itself. Call it to
// plan or to measure the step that a Run would take.
#pragma once

#include <chrono>

#include "flashtape/core/files/safetensors.h"
#include "flashtape/train/tasks/settings.h"
#include "flashtape/train/tasks/task.h"

namespace ft {
namespace detail {
struct StoredRun;
}

struct ResolveOptions {
  // Only training needs data: a step to measure or to plan gets random tokens if it has none. A plan also
  // needs no weights and no GPU.
  enum class Purpose : uint8_t { train, measure, plan } purpose = Purpose::train;
  std::function<void(const std::string&)> on_note{};  // messages for the user, such as a skipped file
  std::function<void(const std::string&)>
      on_progress{};  // lines that replace one another, while data is read
  Group group{};      // the ranks of the job
  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();  // for Settings::minutes
  const detail::StoredRun* resumed = nullptr;
};

struct Resolved {
  // It has a model, data and a recipe. Its `model` also loads the weights to start from, and attaches any
  // adapter.
  Task task;
  // They are complete, and repeat the run. Only with `minutes` do they lack the steps and the intervals
  // between evaluations and checkpoints, which take real steps to find.
  Settings settings;
  Settings::Compute compute{};

  // The rest is for a Run.
  std::function<Safetensors(const Model&)> contents{};  // what a checkpoint holds of the model
  // Makes a run's folder hold what its checkpoints need beside them, and no leftovers of another run's.
  std::function<void(const std::filesystem::path& folder)> write_beside{};
  std::vector<std::filesystem::path> data_files{};
  std::optional<double> most_epochs{};  // beyond which a run that chooses its own length would overfit
};

Resolved resolve(const Task& task, const Settings& given, const ResolveOptions& options = {});

}  // namespace ft
