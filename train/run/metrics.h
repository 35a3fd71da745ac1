// A run's metrics: metrics.jsonl, and the same numbers in a TensorBoard event file.
#pragma once

#include "flashtape/core/files/files.h"
#include "flashtape/core/files/json.h"
#include "flashtape/train/stopwatch.h"
#include "flashtape/train/trainer.h"

namespace ft::detail {

class Metrics {
 public:
  // Starts from the rows up to `last_step` that the folder has. Later ones are about to be repeated. A new
  // row's "seconds" are those of the last of them, and what `clock` shows.
  Metrics(Path folder, int last_step, const Stopwatch& clock = {});

  // Rows are kept in memory until publish() has replaced the folder's files. From then on they are appended
  // to those.
  void add(const TrainReport& report);
  void publish();

  // These two are for the rows that are still in memory.
  std::optional<TrainReport> take_last(int step);  // takes the last row out, if it is that step's
  std::optional<TrainReport> with_lowest_val_loss() const;

 private:
  Path folder_;
  Stopwatch clock_;
  double earlier_seconds_ = 0;
  std::vector<std::string> rows_;
  Path events_file_;  // empty until publish()
};

constexpr const char* kMetricsFile = "metrics.jsonl";

// The rows of a folder's metrics.jsonl that can be read. Each has "seconds", the run's wall time so far.
std::vector<Json> read_metrics(const Path& folder);

// A report's keys, as the program prints them too.
JsonFields fields_of(const TrainReport& report);

// TensorBoard's records. The first also tells it to forget what it had read of the run.
std::string first_events(double time);
// A scalar for each number of a row but its step and its times.
std::string events_of(const Json& row);

}  // namespace ft::detail
