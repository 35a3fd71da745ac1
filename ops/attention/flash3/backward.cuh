// What flash3's backward kernels share: their Work, their producer and their launch. Each has a Shared
// with its sizes, and with the buffers and pipelines that the producer names.
#pragma once

#include "flashtape/ops/attention/flash3/tensor_map.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/tensor_cores/wgmma.cuh"

namespace ft::detail::gpu::hopper::backward {

constexpr int kWarps = 8;  // that consume

struct TensorMaps {
  CUtensorMap q, k, v, d_o;
};

// A tile of keys.
struct Work {
  Sequence sequence;
  int kv_head, key;
  const CellRun* last_run;
};

template <class Shared>
__device__ auto tiles_of(const FusedCall& call, const Work& work) {
  return QueryTiles<Shared::kQueries, Shared::kRuns>(call, work.sequence, work.last_run, work.kv_head,
                                                     work.key, Shared::kKeys);
}

static __device__ unsigned next_tile = 0;

template <class Shared>
__device__ void produce(Shared& shared, const FusedCall& call, const TensorMaps& maps,
                        const BackwardWorkspace& workspace, const Schedule& schedule) {
  constexpr int kQueries = Shared::kQueries, kKeys = Shared::kKeys;
  const auto describe = [&](unsigned index, Work& work) {
    const Schedule::Work tile = schedule[index];
    work = {call.sequence(tile.sequence), tile.head, tile.rank * kKeys};
    if (work.key >= work.sequence.scores.columns) return false;
    if (Shared::kRuns) work.last_run = call.rules.by_key.last_run(tile.sequence, tile.head, work.key);
    return true;
  };
  unsigned works = 0, steps = 0;
  shared.queue.produce(&next_tile, schedule.size(), describe, [&](const Work& work) {
    const Sequence& s = work.sequence;
    auto tile = tiles_of<Shared>(call, work);
    if (tile.done()) return;
    const auto keys = [&] {
      return Corner{call.packed() ? 0 : s.index, work.kv_head, s.first_key + work.key};
    };
    shared.v.prefetch(maps.v, keys());
    shared.k[shared.k_pipeline.stage(works)].load(
        maps.k, keys(), shared.k_pipeline.acquire(works).expecting(sizeof(shared.v)));
    for (bool first = true; !tile.done(); tile.advance(), ++steps, first = false) {
      const int stage = shared.q_pipeline.stage(steps);
      const Corner queries{call.packed() ? 0 : s.index, tile.head, s.first_query + tile.query()};
      Barrier& ready =
          shared.q_pipeline.acquire(steps).expecting(2 * sizeof(shared.q[0]) + sizeof(shared.terms[0]));
      shared.q[stage].load(maps.q, queries, ready);
      shared.d_o[stage].load(maps.d_o, queries, ready);
      load_block(shared.terms[stage],
                 workspace.terms_at<kQueries>(workspace.layout.first_row(call, s, tile.head) + tile.query()),
                 ready);
      // V comes last, because its one buffer is freed last.
      if (first)
        shared.v.load(maps.v, keys(), shared.v_pipeline.acquire(works++).expecting(sizeof(shared.v)));
    }
  });
}

// Stores a warp's 16 rows of dK or dV, which start at `key`.
template <class T, int D>
__device__ void write_keys(Accumulator<16, D>& sums, const FusedCall& call, const Strided& to,
                           const Work& work, int key) {
  const Sequence& sequence = work.sequence;
  sums.template rounded<T>().write(to.at<T>(sequence.index, sequence.first_key + key, work.kv_head), to.row,
                                   sequence.scores.columns - key, to.size);
}

using Kernel = void (*)(FusedCall, TensorMaps, BackwardWorkspace, Schedule, float scale);

template <class Shared>
void launch_backward(Kernel kernel, const FusedCall& call, const BackwardWorkspace& workspace,
                     const Schedule& schedule) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  const TensorMaps maps{tensor_map(call, call.q, call.query_rows, call.heads, Shared::kQueries),
                        tensor_map(call, call.k, call.key_rows, call.kv_heads, Shared::kKeys),
                        tensor_map(call, call.v, call.key_rows, call.kv_heads, Shared::kKeys),
                        tensor_map(call, call.d_o, call.query_rows, call.heads, Shared::kQueries)};
  launch(kernel, {std::min(schedule.size(), properties().multiprocessors), 384, sizeof(Shared)}, call, maps,
         workspace, schedule, float(call.scale));
}

// For head sizes over 128, in backward_large_heads.cu.
void launch_large_heads(const FusedCall& call, const BackwardMemory& memory);

}  // namespace ft::detail::gpu::hopper::backward
