#pragma once

#include <functional>

#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"

namespace ft::detail {

// Runs work that launches the same kernels each time: first as it is, which loads and tunes them and maps the
// memory, and from then on as a CUDA graph. The graph's temporaries are free space to the allocator, so if
// anything has moved in there to stay, the work is recorded anew.
class Replay {
 public:
  void operator()(const std::function<void()>& work) {
    if (!std::exchange(warm_, true)) return work();
    if (!graph_ || disturbed_since(Device::cuda, mark_) || deterministic_ != deterministic()) {
      graph_ = nullptr;
      mark_ = ledger_mark(Device::cuda);
      deterministic_ = deterministic();
      graph_ = gpu::capture(work);
    }
    graph_();
  }

 private:
  bool warm_ = false, deterministic_ = false;
  uint64_t mark_ = 0;
  std::function<void()> graph_;
};

}  // namespace ft::detail
