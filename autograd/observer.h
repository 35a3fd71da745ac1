// A hook that is called after each op, on which profiling, tracing and the NaN check are built.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "flashtape/autograd/tape.h"

namespace ft {

// Describes an op, or its derivative, that has just run. On the GPU, it has only been queued.
struct OpEvent {
  const char* op;
  bool backward;
  bool on_tape;  // false for an op whose inputs are all constants, which may be a helper of the next op
  std::vector<Tensor> read, written;
  std::vector<Saved> saved{};  // the saved tensors of a derivative, which are also in `read`
  bool in_place = false;       // if false, a result that shares an input's memory is a view of that input
  std::string_view scope{};
  double flops = 0;  // FLOPs of the matrix products and attention since the previous event
};

// While an Observer lives, `on_op` is called after each of this thread's ops. The ops that `on_op` itself
// runs are not reported.
class Observer {
 public:
  explicit Observer(std::function<void(const OpEvent&)> on_op);
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // These let code report work that is not an op, such as an optimiser step: any() says whether this thread
  // has an observer, and notify() calls each one.
  static bool any();
  static void notify(OpEvent event);

 private:
  std::shared_ptr<std::function<void(const OpEvent&)>> on_op_;
};

namespace detail {
void count_flops(double flops);
}

}  // namespace ft
