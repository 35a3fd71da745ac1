// Watching ops as they run: their time and memory, a trace of both, and the first NaN.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "flashtape/autograd/observer.h"

namespace ft {

struct OpRecord {
  std::string op, scope;
  bool backward;
  std::string result;           // its first, as "f32 [12, 64, 128]"
  double bytes, flops;          // the least that it must move; and those of its matrix products
  memory::BytesByRole live;     // just after it
  double start_ms = 0, ms = 0;  // from the end of the op before, on the device's clock
};

// Logs this thread's ops from its construction until finish().
class OpLog {
 public:
  explicit OpLog(Device device);

  // Waits for the device.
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

// For ui.perfetto.dev or chrome://tracing: a slice for each op, and a counter for the bytes of each role.
void write_trace(const std::filesystem::path& path, const std::vector<OpRecord>& records);

// While it lives, the first op or derivative that makes a NaN throws an error that names it. It waits for the
// device after every op.
class NanCheck : Observer {
 public:
  NanCheck();
};

}  // namespace ft
