#include "flashtape/train/run/run_folder.h"

#include <sys/file.h>

#include <cstring>

#include "flashtape/core/files/output.h"
#include "flashtape/train/run/metrics.h"

namespace ft::detail {
namespace {

constexpr const char* kBestKey = "flashtape.best";

}  // namespace

std::vector<Path> RunFolder::files() const {
  return {checkpoint_file(),    previous_file(), best_file(),       config_file(),
          path_ / kMetricsFile, path_ / "best",  path_ / "previous"};
}

bool RunFolder::has_model() const {
  return holds_model(path_) || present(previous_file()) || present(best_file());
}

// The system drops the lock when its process ends, however that happens.
void RunFolder::lock() {
  make_folder(path_);
  File file(std::fopen((path_ / kRunLock).c_str(), "ae"));
  if (!file) fail("cannot write to ", path_.string(), ": ", std::strerror(errno));
  require(flock(fileno(file.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, "another run is using ",
          path_.string(), "; stop it, or choose another --out");
  lock_ = std::move(file);
  Transaction::finish(checkpoint_file());
}

std::optional<SafetensorsFile> RunFolder::open_checkpoint(const Note& note) {
  if (!present(checkpoint_file()) && !present(previous_file())) return std::nullopt;
  try {
    SafetensorsFile last(checkpoint_file());
    checkpoint_is_ours_ = true;
    return last;
  } catch (const Error& error) {
    const char* advice = "To start again from the first step, which keeps best/, delete the damaged files.";
    require(present(previous_file()), error.what(), "\nThe run has no earlier checkpoint. ", advice);
    SafetensorsFile previous =
        explaining(join(error.what(), "\n", advice, " The checkpoint before it is unusable too"),
                   [&] { return SafetensorsFile(previous_file()); });
    note(join("The last checkpoint is unusable: ", error.what(), "\nGoing on from the one before it, ",
              previous_file().string()));
    return previous;
  }
}

// The last checkpoint gets a second name before it is replaced, so at no moment does the folder lack one.
void RunFolder::write_checkpoint(const Safetensors& contents) {
  if (!checkpoint_is_ours_) {
    write_safetensors(checkpoint_file(), contents);
    checkpoint_is_ours_ = true;
    return;
  }
  const Path second_name = previous_file().replace_filename(".flashtape-next");
  make_folder(second_name.parent_path());
  remove_file(second_name);
  std::error_code error;
  std::filesystem::create_hard_link(checkpoint_file(), second_name, error);
  if (error)
    std::filesystem::copy_file(checkpoint_file(), second_name, error);  // some file systems have no links
  try {
    write_safetensors(checkpoint_file(), contents);
  } catch (...) {
    std::filesystem::remove(second_name, error);
    throw;
  }
  // The new checkpoint is safe by now. If the last could not be kept, previous/ still has the one before it.
  if (!error) std::filesystem::rename(second_name, previous_file(), error);
  remove_file(second_name);
}

void RunFolder::remove_previous_checkpoint() const { remove_file(previous_file()); }

void RunFolder::remove_stop_file() const { remove_file(stop_file()); }

void RunFolder::require_replaceable() const {
  for (const Path& file : {previous_file(), best_file()}) {
    require(
        !std::filesystem::is_symlink(file.parent_path()), file.parent_path().string(),
        " is a link, so the run cannot be replaced in one step; remove the link, or choose another --out");
  }
}

std::optional<Best> RunFolder::read_best(const std::optional<Best>& recorded, const Note& note) const {
  if (!present(best_file())) return std::nullopt;
  try {
    const SafetensorsFile file(best_file());
    if (file.metadata().contains(kBestKey)) {
      return explaining(best_file(), [&] {
        const Json label = parse_json(file.metadata().at(kBestKey));
        return Best{get<int>(label, "step"), get<double>(label, "val_loss")};
      });
    }
  } catch (const Error& error) {
    note(join("The best model is unusable, so the next evaluation will replace it: ", error.what()));
    return std::nullopt;
  }
  // The first release stored no label, but it wrote each row of the metrics before it saved that step's
  // model.
  const std::optional<TrainReport> row = Metrics(path_, INT32_MAX).with_lowest_val_loss();
  if (row && row->val_loss && (!recorded || *row->val_loss < recorded->val_loss))
    return Best{row->step, *row->val_loss};
  require(recorded.has_value(), "no held-out loss is recorded for ", best_file().string(),
          ", so this run could replace it with a worse model; move it away, or start from it with --init");
  return recorded;
}

void RunFolder::write_best(Safetensors contents, const Best& best) const {
  contents.metadata[kBestKey] = to_text(Json{{"step", best.step}, {"val_loss", best.val_loss}});
  make_folder(best_file().parent_path());
  write_safetensors(best_file(), contents);
}

void RunFolder::write_config(const Settings& settings) const {
  write_small_file(config_file(), settings.to_json());
}

}  // namespace ft::detail
