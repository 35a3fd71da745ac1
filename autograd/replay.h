#pragma once

#include <functional>

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"

namespace ft::detail {

// Runs work that launches the same kernels each time: first as it is, which loads and tunes them and maps the
// memory, and from then on as a CUDA graph. The graph's temporaries are free space to the allocator, so if
// anything has moved in there to stay, the work is recorded anew.
class Replay {
 public:
  // An observer must see each op as it runs, a dry run has no kernels to record, and an isolated temporary is
  // unmapped before the graph would use it.
  static bool is_possible(Device device) {
    return device == Device::cuda && !Observer::any() && !dry_run() && !isolates_blocks();
  }

  // Returns whether it ran as a graph.
  bool run(const std::function<void()>& work) {
    if (!warm_) {
      work();
      warm_ = true;
      return false;
    }
    if (!graph_ || disturbed_since(Device::cuda, mark_) || deterministic_ != deterministic()) {
      graph_ = nullptr;
      mark_ = ledger_mark(Device::cuda);
      deterministic_ = deterministic();
      graph_ = gpu::capture(work);
    }
    graph_();
    return true;
  }

 private:
  bool warm_ = false, deterministic_ = false;
  uint64_t mark_ = 0;
  std::function<void()> graph_;
};

}  // namespace ft::detail
