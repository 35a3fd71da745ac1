// The files of a run, and the order of writing them that never loses one. run.h lists them.
#pragma once

#include "flashtape/models/formats/model_file.h"
#include "flashtape/train/tasks/data_settings.h"

namespace ft::detail {

// When the model in best/ was saved, and its held-out loss.
struct Best {
  int step;
  double val_loss;
};

class RunFolder {
 public:
  explicit RunFolder(Path path) : path_(std::move(path)) {}

  const Path& path() const { return path_; }
  Path checkpoint_file() const { return path_ / kModelFile; }
  Path config_file() const { return path_ / kRunConfig; }
  // A user creates this file to make the run save and stop. The run then removes it, so that it can resume.
  Path stop_file() const { return path_ / "STOP"; }
  void remove_stop_file() const;
  std::vector<Path> files() const;  // that a run writes, and their folders, whether they exist or not

  bool has_model() const;  // as a checkpoint, or in best/

  // Makes the folder, keeps other runs out of it, and finishes a change that a crash has interrupted.
  void lock();
  bool locked() const { return lock_ != nullptr; }

  // The last checkpoint, or with a note the one before it, if the last is damaged or missing.
  std::optional<SafetensorsFile> open_checkpoint(const Note& note);
  // Writes a new checkpoint. The one that it replaces is kept in previous/, unless that one is damaged or
  // another run's.
  void write_checkpoint(const Safetensors& contents);
  void remove_previous_checkpoint() const;
  // Throws if the folder's files could not all be replaced in one Transaction.
  void require_replaceable() const;

  // What best/ holds, if anything. It may be newer than the checkpoint, whose own record is `recorded`.
  std::optional<Best> read_best(const std::optional<Best>& recorded, const Note& note) const;
  void write_best(Safetensors contents, const Best& best) const;

  void write_config(const Settings& settings) const;

 private:
  Path previous_file() const { return path_ / "previous" / kModelFile; }
  Path best_file() const { return path_ / "best" / kModelFile; }

  Path path_;
  File lock_;
  bool checkpoint_is_ours_ = false;  // and whole, so that it is worth keeping as the previous one
};

}  // namespace ft::detail
