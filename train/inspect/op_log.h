// Tools that watch ops as they run: a log of their time and memory, a trace file, and a check for NaNs.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "flashtape/autograd/observer.h"

namespace ft {

struct OpRecord {
  std::string op, scope;
  bool backward;
  std::string result;        // the dtype and shape of its first result, such as "f32 [12, 64, 128]"
  double bytes, flops;       // the minimum bytes that it must move, and its matmul FLOPs
  memory::BytesByRole live;  // the live bytes just after it ran
  // Its start, counted from the start of the log, and its duration, on the device's clock. An op starts where
  // the previous one ended.
  double start_ms = 0, ms = 0;
};

// Logs this thread's ops from its construction until finish().
class OpLog {
 public:
  explicit OpLog(Device device);

  // Stops logging, waits for the device, and returns the records.
  std::vector<OpRecord> finish();

 private:
  void add(const OpEvent& event);
  void mark_time();

  Device device_;
  std::vector<OpRecord> records_;
  std::vector<std::shared_ptr<void>> marks_;
  double helper_flops_ = 0;
  std::unique_ptr<Observer> observer_;
};

// Writes a trace for ui.perfetto.dev or chrome://tracing, with a slice for each op and a counter for the live
// bytes of each Role.
void write_trace(const std::filesystem::path& path, const std::vector<OpRecord>& records);

// While it lives, the first op or derivative that makes a NaN throws an error that names it. It waits for the
// device after every op.
class NanCheck : Observer {
 public:
  NanCheck();
};

}  // namespace ft
