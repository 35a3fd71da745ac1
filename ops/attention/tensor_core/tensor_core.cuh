// What the tensor-core backends share around their kernels: the choice of an instantiation, and backward's
// order of work and workspace.
#pragma once

#include "flashtape/ops/attention/rules/rules.cuh"
#include "flashtape/ops/attention/tensor_core/backward_memory.h"
#include "flashtape/ops/attention/tensor_core/schedule.cuh"

namespace ft::detail::gpu {

// Calls f<T, D>() with the smallest of the head sizes D that holds the call's; the rest is zeros.
template <int D, int... Larger, class F>
void dispatch_kernel(const Problem& p, F f) {
  if constexpr (sizeof...(Larger) > 0) {
    if (p.dim > D) return dispatch_kernel<Larger...>(p, f);
  }
  p.dtype == DType::bf16 ? f.template operator()<BFloat16, D>() : f.template operator()<Float16, D>();
}

// Calls f<T, D, kGeneral>().
template <class F>
void dispatch_flash2(const Problem& p, F f) {
  if (!needs_general_flash2(p))
    return dispatch_kernel<32, 64, 128>(p, [&]<class T, int D>() { f.template operator()<T, D, false>(); });
  dispatch_kernel<64, 128, 256>(p, [&]<class T, int D>() { f.template operator()<T, D, true>(); });
}

// flash3 has the registers for only one of these, and at a head size of 256 only for a pattern: f<T, D,
// kExtra>(). Each but `none` takes a pattern. `relative` and `rules` also take a mask and ALiBi, and `rules`
// a bias and softcap.
enum class Extra { none, pattern, dropout, relative, rules };

template <class F>
void dispatch_flash3(const Problem& p, F f) {
  dispatch_kernel<64, 128, 256>(p, [&]<class T, int D>() {
    if constexpr (D <= 128) {
      if (p.rules.has_relative) return f.template operator()<T, D, Extra::relative>();
      if (!p.plain_scores()) return f.template operator()<T, D, Extra::rules>();
      if (p.dropout.threshold > 0) return f.template operator()<T, D, Extra::dropout>();
    }
    if (p.rules.has_pattern) return f.template operator()<T, D, Extra::pattern>();
    f.template operator()<T, D, Extra::none>();
  });
}

// The tiles of queries that a tile of keys meets, in every head that reads it. They go from last to first,
// and through all of those heads at each, so that under a causal mask the blocks of a sequence move in step,
// and none waits for another's turn at dQ. `last` ends the keys' line, which counts only with kRuns.
template <int kQueries, bool kRuns>
class QueryTiles {
 public:
  __device__ QueryTiles(const Problem& p, const Sequence& s, const CellRun* last, int kv_head, int key,
                        int keys)
      : head(kv_head * p.group()),
        first_head_(head),
        end_head_(head + p.group()),
        walk_(s.scores.transposed().columns_of(key, keys), kRuns ? last : nullptr) {}

  __device__ bool done() const { return walk_.done(); }
  __device__ int query() const { return walk_.position; }
  __device__ const CellBits* bits() const { return walk_.template bits<kRuns>(); }
  __device__ void advance() {
    if (++head == end_head_) head = first_head_, walk_.template advance<kRuns>();
  }

  int head;

 private:
  int first_head_, end_head_;
  TileWalk<kQueries> walk_;
};

// Backward's blocks each own some keys, so they all add to dQ. They do so in f32, here, and in the order of
// an accumulator's registers, which makes every addition contiguous: [rows / 16][D / 8][lane][4].
struct BackwardWorkspace {
  PaddedRows layout;
  float* terms;  // a RowTerms for each tile
  float* dq;
  int* turns;  // for each 32 rows, a count of the blocks that have added
  bool in_order;
  bool zeroed;  // dQ starts as zeros; if not, the first turn at a tile stores instead of adding

  template <int kTile>
  __device__ const RowTerms<kTile>* terms_at(int64_t row) const {
    return reinterpret_cast<const RowTerms<kTile>*>(terms + row * RowTerms<kTile>::kCount);
  }

  template <int D>
  __device__ float* dq_at(int64_t row, int column) const {
    return dq + row * D + column * 16;
  }

  // A block may wait for those with earlier keys: they were started before it, so they are running or done.
  // Sums in floating point repeat only if their order does.
  __device__ void await_turn(int64_t row, int turn) const {
    for (int seen = 0; seen < turn;) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(turns + row / 32) : "memory");
    }
  }
  // The release is needed even after a wait for the copy engine: without it, the next block's additions can
  // overtake this one's.
  __device__ void end_turn(int64_t row) const {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(turns + row / 32) : "memory");
  }
};

// Turns in order need the tiles of keys to start in order.
inline Schedule schedule_of_keys(const Problem& p, int key_tile) {
  const int64_t streamed_bytes = int64_t{8} * p.queries * p.dim * p.group();  // Q, dO and dQ
  Lines lines = p.rules.by_key;
  if (deterministic()) lines.first = nullptr;
  return {p.batch, p.kv_heads, ceil_div(p.keys, key_tile), streamed_bytes, lines};
}

// How many tiles of keys before this one add to the dQ of a tile of queries.
template <int kQueries, int kKeys, bool kRuns>
__device__ int turn_of(const Problem& p, const Sequence& sequence, int kv_head, int query, int key) {
  const int first = sequence.scores.columns_of(query, kQueries).begin / kKeys * kKeys;
  const CellRun* run = kRuns ? p.rules.by_query.last_run(sequence.index, kv_head, query) : nullptr;
  if (run == nullptr) return (key - first) / kKeys;
  int keys = 0;
  for (; run->end > first; --run) keys += max(0, min(run->end, key) - max(run->begin, first));
  return keys / kKeys;
}

// Fills a workspace for a kernel with this tile of queries, calls `kernel` with it, and then scales and
// rounds dQ, if it was summed there.
void with_backward_workspace(const FusedCall& call, const BackwardMemory& memory, int tile, bool zero_dq,
                             const std::function<void(const BackwardWorkspace&)>& kernel);

}  // namespace ft::detail::gpu
