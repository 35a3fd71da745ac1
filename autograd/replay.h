#pragma once

#include <functional>

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"

namespace ft::detail {

// Runs work that launches the same kernels each time: first as it is, which loads and tunes them and maps the
// memory, and from then on as a CUDA graph. The graph's temporaries are free space to the allocator, so if
// anything has moved in there to stay, the work is recorded anew.
// A graph is replayed only once two runs in a row have had the same ops and host values. Work that keeps
// changing them runs as it is.
class Replay {
 public:
  // An observer must see each op as it runs, a dry run has no kernels to record, and an isolated temporary is
  // unmapped before the graph would use it.
  static bool is_possible(Device device) {
    return device == Device::cuda && !Observer::any() && !dry_run() && !isolates_blocks();
  }

  // Returns whether the work runs as a graph. With `checks`, it runs once as it is, and this throws if that
  // differs from what the graph has been doing.
  bool run(const std::function<void()>& work, bool checks = false);

 private:
  bool deterministic_ = false, is_steady_ = false;
  int runs_on_host_ = 0;
  uint64_t mark_ = 0, host_values_ = 0;
  std::function<void()> graph_;
};

}  // namespace ft::detail
