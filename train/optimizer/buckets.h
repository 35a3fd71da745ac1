#pragma once

#include <unordered_map>

#include "flashtape/train/optimizer/optimizer.h"

namespace ft::detail {

// Sums the gradients of all replicas, a stretch of the flat buffer at a time: each starts as soon as backward
// has finished its parameters. With a sharded optimiser, a sum goes only to the rank that will use it.
class GradientBuckets {
 public:
  explicit GradientBuckets(const Optimizer& optimizer);

  // For Tape::on_gradient.
  void complete(const Var& parameter);
  // Starts what is left, and waits for all. Gradients that nothing contributed to must have been zeroed.
  void finish();

 private:
  struct Bucket {
    int64_t begin, end;
    int owner;    // or -1 for all
    int waiting;  // parameters
    bool started = false;
  };

  void start(Bucket& bucket);

  Parameters parameters_;
  Group group_;
  std::vector<Bucket> buckets_;
  std::unordered_multimap<const void*, size_t> buckets_of_;  // by the address of a parameter's value
  std::vector<Transfer> transfers_;
};

}  // namespace ft::detail
