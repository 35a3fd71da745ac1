// What the tensor-core backends share around their kernels: the choice of an instantiation, and backward's
// order of work and workspace.
#pragma once

#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/attention/schedule.cuh"

namespace ft::detail::gpu {

// Calls f<T, D, kDropout>() with the smallest of the head sizes D that holds the call's; the rest is zeros.
template <int D, int... Larger, class F>
void dispatch_kernel(const Problem& p, F f) {
  if constexpr (sizeof...(Larger) > 0) {
    if (p.dim > D) return dispatch_kernel<Larger...>(p, f);
  }
  const auto with_type = [&]<class T>() {
    p.dropout.threshold > 0 ? f.template operator()<T, D, true>() : f.template operator()<T, D, false>();
  };
  p.dtype == DType::bf16 ? with_type.template operator()<BFloat16>()
                         : with_type.template operator()<Float16>();
}

// The tiles of queries that a tile of keys meets, in every head that reads it. They go from last to first,
// so that under a causal mask the blocks of one head move in step.
template <int kQueries>
class QueryTiles {
 public:
  __device__ QueryTiles(const Problem& p, const BandedMatrix& scores_t, int kv_head, int key, int keys) {
    const Range queries = scores_t.columns_of(key, keys);
    lowest_ = queries.begin / kQueries * kQueries;
    query = highest_ = (queries.end - 1) / kQueries * kQueries;
    head = kv_head * p.group();
    end_head_ = queries.size() > 0 ? head + p.group() : head;
  }

  __device__ bool done() const { return head == end_head_; }
  __device__ void advance() {
    query -= kQueries;
    if (query < lowest_) query = highest_, ++head;
  }

  int head, query;

 private:
  int lowest_, highest_, end_head_;
};

// Backward's blocks each own some keys, so they all add to dQ. They do so in f32, here.
struct BackwardWorkspace {
  float* terms;  // [3, rows of m]: see RowTerms
  float* dq;     // [rows of m, D]
  int* turns;    // null unless deterministic: for each tile of queries, how many blocks have added to it

  // Sums in floating point repeat only if their order does, so a block may wait for those with earlier keys.
  // They were started before it, so they are running or done.
  __device__ void await_turn(int64_t row, int turn) const {
    for (int seen = -1; seen != turn;) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(turns + row) : "memory");
    }
  }
  __device__ void end_turn(int64_t row) const {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(turns + row) : "memory");
  }
};

// Fills a workspace, calls `kernel` with it, and then scales and rounds dQ.
void with_backward_workspace(const FusedCall& call,
                             const std::function<void(const BackwardWorkspace&)>& kernel);

}  // namespace ft::detail::gpu
