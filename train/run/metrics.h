// A run's metrics: metrics.jsonl, and the same numbers in a TensorBoard event file.
#pragma once

#include "flashtape/models/files/files.h"
#include "flashtape/models/files/json.h"
#include "flashtape/train/trainer.h"

namespace ft::detail {

class Metrics {
 public:
  // Keeps the rows up to `last_step` that the folder has. Later ones are about to be repeated.
  Metrics(const Path& folder, int last_step);

  void add(const TrainReport& report);

 private:
  struct Log {
    void open(const Path& at, const std::string& contents);
    void append(const std::string& bytes) const;

    Path path;
    File file;
  };

  Log rows_, events_;
};

// TensorBoard's records. The first also tells it to forget what it had read of the run.
std::string first_events(double time);
// A scalar for each number of a row but its step and time.
std::string events_of(const Json& row);

}  // namespace ft::detail
