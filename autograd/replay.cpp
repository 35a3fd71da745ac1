#include "flashtape/autograd/replay.h"

#include <iostream>

#include "flashtape/core/host_values.h"

namespace ft::detail {

bool Replay::run(const std::function<void()>& work, bool checks) {
  constexpr int kMostAttempts = 4;
  const bool is_ready =
      is_steady_ && graph_ && !disturbed_since(Device::cuda, mark_) && deterministic_ == deterministic();
  if (is_ready && !checks) return graph_(), true;
  if (!is_steady_ && runs_on_host_ == kMostAttempts) return work(), false;

  const bool records = runs_on_host_ > 0 && !is_ready;
  host_values = 0;
  if (records) {
    graph_ = nullptr;
    mark_ = ledger_mark(Device::cuda);
    deterministic_ = deterministic();
    graph_ = gpu::capture(work);
  } else {
    work();
  }
  const bool is_same = runs_on_host_ > 0 && host_values == host_values_;
  require(is_same || !is_steady_,
          "the model's ops, or a number that it gives one, have changed since they were recorded as a CUDA "
          "graph, "
          "which has gone on with the old ones. Put what changes into the batch, or pass --no-graph");
  is_steady_ = is_same;
  host_values_ = host_values;
  if (records) graph_();
  if (++runs_on_host_ == kMostAttempts && !is_steady_)
    std::cerr << "flashtape: the model's ops or their numbers change from step to step, so it runs without a "
                 "CUDA graph.\n";
  return records || is_ready;
}

}  // namespace ft::detail
