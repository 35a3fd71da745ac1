#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "flashtape/autograd/tape.h"

namespace ft {

// An op, or its derivative, that has just run; on the GPU, that has just been queued.
struct OpEvent {
  const char* op;
  bool backward;
  bool on_tape;  // not so an op on constants, which may be a helper of the next
  std::vector<Tensor> read, written;
  std::vector<Saved> saved{};  // that a derivative had; they are among those read
  bool in_place = false;       // else a result that shares an input's memory is a view of it
  std::string_view scope{};
  double flops = 0;  // of the matrix products and attention since the last event
};

// While it lives, it is told of this thread's ops. The ops that `on_op` itself runs are not reported.
class Observer {
 public:
  explicit Observer(std::function<void(const OpEvent&)> on_op);
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // For what is no op on a tape, as an optimiser's step.
  static bool any();
  static void notify(OpEvent event);

 private:
  std::shared_ptr<std::function<void(const OpEvent&)>> on_op_;
};

namespace detail {
void count_flops(double flops);
}

}  // namespace ft
