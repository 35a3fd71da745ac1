// FlashAttention-3 backward. As in flash2, a block owns 128 keys, with their dK and dV in registers, and
// streams Q and dO past them; each of two consumers has 64 of the keys. dQ needs dS from both. So that
// neither waits for the other, a tile's dQ is computed one step late, and the two drift apart to share the
// tensor cores. Each consumer computes half of that dQ, and a helper warp carries it from shared memory to
// the workspace.
#include "flashtape/ops/attention/flash3/staged_bias.cuh"
#include "flashtape/ops/attention/flash3/tensor_map.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/tensor_cores/wgmma.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kKeys = 128;
constexpr int kWarps = 8;  // that consume

struct TensorMaps {
  CUtensorMap q, k, v, d_o;
};

struct Work {
  Sequence sequence;
  int kv_head, key;
};

template <int kHeadSize, Extra kWith>
struct Shared {
  static constexpr bool kDropout = kWith == Extra::dropout, kRules = kWith == Extra::rules;
  static constexpr int D = kHeadSize;
  static constexpr int kQueries = 8192 / D;  // S^T and dP^T get the registers that dK and dV leave

  __device__ static auto tiles_of(const FusedCall& call, const BackwardWorkspace& workspace,
                                  const Work& work) {
    return QueryTiles<kQueries, kRules>(call, workspace.mask, work.sequence, work.kv_head, work.key, kKeys);
  }

  // A consumer's half of dQ has 64 rows.
  static constexpr int kDqColumns = kQueries == 128 ? D : D / 2;
  __device__ static int dq_row(int consumer) { return kQueries == 128 ? 64 * consumer : 0; }
  __device__ static int dq_column(int consumer) { return kQueries == 128 ? 0 : kDqColumns * consumer; }

  Tile<kKeys, 2 * D> k[2], v;  // the late dQ still reads the last Work's K
  Tile<kQueries, 2 * D> q[2], d_o[2];
  Tile<kKeys, 2 * kQueries> ds_t[2];
  Pack<float, 4> dq[2][4][kDqColumns / 8][32];  // by consumer, warp, block and lane
  RowTerms<kQueries> terms[2];
  Pipeline<2> k_pipeline, ds_pipeline;
  Pipeline<2, true> q_pipeline;
  Pipeline<1> v_pipeline, dq_pipeline[2];
  WorkQueue<Work> queue;
};

__device__ unsigned next_tile = 0;

template <class Shared>
__device__ void produce(Shared& shared, const FusedCall& call, const TensorMaps& maps,
                        const BackwardWorkspace& workspace, const Schedule& schedule) {
  constexpr int kQueries = Shared::kQueries;
  const auto describe = [&](unsigned index, Work& work) {
    const Schedule::Work tile = schedule[index];
    work = {call.sequence(tile.sequence), tile.head, tile.rank * kKeys};
    return work.key < work.sequence.scores.columns;
  };
  unsigned works = 0, steps = 0;
  shared.queue.produce(&next_tile, schedule.size(), describe, [&](const Work& work) {
    const Sequence& s = work.sequence;
    auto tile = Shared::tiles_of(call, workspace, work);
    if (tile.done()) return;
    const auto keys = [&] {
      return Corner{call.packed() ? 0 : s.index, work.kv_head, s.first_key + work.key};
    };
    shared.v.prefetch(maps.v, keys());
    shared.k[shared.k_pipeline.stage(works)].load(
        maps.k, keys(), shared.k_pipeline.acquire(works).expecting(sizeof(shared.v)));
    for (bool first = true; !tile.done(); tile.advance(), ++steps, first = false) {
      const int stage = shared.q_pipeline.stage(steps);
      const Corner queries{call.packed() ? 0 : s.index, tile.head, s.first_query + tile.query};
      Barrier& ready =
          shared.q_pipeline.acquire(steps).expecting(2 * sizeof(shared.q[0]) + sizeof(shared.terms[0]));
      shared.q[stage].load(maps.q, queries, ready);
      shared.d_o[stage].load(maps.d_o, queries, ready);
      load_block(shared.terms[stage],
                 workspace.terms_at<kQueries>(workspace.layout.first_row(call, s, tile.head) + tile.query),
                 ready);
      // V comes last, because its one buffer is freed last.
      if (first)
        shared.v.load(maps.v, keys(), shared.v_pipeline.acquire(works++).expecting(sizeof(shared.v)));
    }
  });
}

// Follows a consumer through its steps. The first block to reach a tile stores, which spares a pass of zeros;
// the others wait for that one, or in deterministic mode for all before them, and add. Under a mask none
// knows that it is the first, so all add to zeros.
template <class Shared>
__device__ void carry_dq(Shared& shared, const FusedCall& call, const BackwardWorkspace& workspace,
                         int consumer) {
  unsigned steps = 0;
  int64_t row = 0;  // of the step before
  int turn = 0;
  const auto carry = [&] {
    const bool real = steps > 0 && lane() == 0;
    const int64_t ticket = row + 32 * consumer;
    const bool adds = turn > 0 || workspace.zeroed;
    if (real) workspace.await_turn(ticket, workspace.in_order ? turn : workspace.zeroed ? 0 : min(turn, 1));
    shared.dq_pipeline[consumer].wait(steps);
    if (real) {
      publish_shared_stores();
      float* to = workspace.dq_at<Shared::D>(row + Shared::dq_row(consumer), Shared::dq_column(consumer));
      unrolled<4>(
          [&](int warp) { store_block(to + 16 * Shared::D * warp, shared.dq[consumer][warp], adds); });
      await_blocks_read();
    }
    shared.dq_pipeline[consumer].release(steps++);
    if (real && (!adds || workspace.in_order)) {
      await_blocks_written();
      workspace.end_turn(ticket);
    }
  };
  shared.queue.consume([&](const Work& work) {
    auto tile = Shared::tiles_of(call, workspace, work);
    for (; !tile.done(); tile.advance()) {
      carry();
      row = workspace.layout.first_row(call, work.sequence, tile.head) + tile.query;
      turn = turn_of<Shared::kQueries, kKeys>(work.sequence, tile.query, work.key);
    }
  });
  carry();
  await_blocks_written();
}

template <class T, class Shared>
__device__ void consume(Shared& shared, const FusedCall& call, const BackwardWorkspace& workspace,
                        float scale, int consumer, int warp) {
  constexpr int D = Shared::D, kQueries = Shared::kQueries;
  constexpr bool kDropout = Shared::kDropout;
  using Dq = Accumulator<16, Shared::kDqColumns>;
  const int warp_row = 64 * consumer + 16 * warp;
  const float keep_scale = kDropout ? call.dropout.keep_scale() : 1;
  unsigned works = 0, steps = 0;

  // Step n reads the dS that step n - 1 stored. Step 0 reads whatever is there, and its dQ goes nowhere.
  shared.ds_pipeline.acquire(0).arrive_as_warp();
  const auto start_dq = [&](Dq& dq, unsigned work) {
    const auto ds = shared.ds_t[shared.ds_pipeline.stage(steps)].columns(Shared::dq_row(consumer));
    start_product<T, 2 * kKeys, false>(
        dq, ds, shared.k[shared.k_pipeline.stage(work)].columns(Shared::dq_column(consumer)));
  };
  const auto hand_over = [&](const Dq& dq, Barrier& ready) {
    unrolled<Shared::kDqColumns / 8>([&](int n) {
      const auto& x = dq.block[0][n];
      shared.dq[consumer][warp][n][lane()] = {x[0], x[1], x[2], x[3]};
    });
    ready.arrive_as_warp();
  };

  shared.queue.consume([&](const Work& work) {
    const Sequence& sequence = work.sequence;
    const int key = work.key + warp_row;
    const Range unmasked = sequence.scores.transposed().columns_of_all(key, 16);
    Accumulator<16, D> dk{}, dv{};
    auto tile = Shared::tiles_of(call, workspace, work);
    const bool has_steps = !tile.done();
    if (has_steps) shared.k_pipeline.wait(works);
    for (bool first = true; !tile.done(); ++steps, first = false) {
      const int stage = shared.q_pipeline.stage(steps);
      const auto& terms = shared.terms[stage];
      Accumulator<16, kQueries> p_t, ds_t;
      shared.q_pipeline.wait(steps);
      const uint32_t shifts = terms.lane_shifts();  // now, while shared memory is not busy with products
      start_product<T, 2 * D, false>(p_t, shared.k[shared.k_pipeline.stage(works)].rows(64 * consumer),
                                     shared.q[stage].rows());
      if (first) shared.v_pipeline.wait(works);
      start_product<T, 2 * D, false>(ds_t, shared.v.rows(64 * consumer), shared.d_o[stage].rows());

      const int head = tile.head, query = tile.query;
      const bool mixed = tile.mixed();
      tile.advance();
      const bool huge = __any_sync(~0U, shifts != 0);
      Barrier& ds_stored = shared.ds_pipeline.acquire(steps + 1);
      float tile_scale = scale;
      if constexpr (Shared::kRules) {
        // The bias lands where this warp's dS will, which is free from here on.
        const auto bias = [&](int slab) {
          return StagedBias<64, 16>(shared.ds_t[shared.ds_pipeline.stage(steps + 1)].chunks[slab][warp_row]);
        };
        FragmentRules<true, 16, kQueries> rules{p_t,
                                                call.rules.of(sequence.index, head, sequence.diagonal),
                                                sequence.scores.transposed(),
                                                key,
                                                query,
                                                scale};
        if (call.rules.bias)
          unrolled<kQueries / 64>(
              [&](int slab) { bias(slab).start(rules.rules.bias, sequence.scores, query + 64 * slab, key); });
        await_products<0>(p_t, ds_t);
        // No registers are left for the cap's slopes, so they go into dP - delta at once.
        rules.cap([&](int r, int c, float slope) {
          const float delta = terms.of_column(terms.kDelta, 0, c);
          ds_t.at(r, c) = fmaf(ds_t.at(r, c) - delta, slope, delta);
        });
        if (call.rules.bias) {
          unrolled<kQueries / 64>(
              [&](int slab) { bias(slab).template add_to<T>(p_t, 64 * slab, rules.scale); });
          rules.scale = 1;
          __syncwarp();
        }
        rules.finish(mixed);
        tile_scale = rules.scale;
      } else {
        await_products<1>(p_t);
        if (!unmasked.covers(query, kQueries)) mask(p_t, sequence.scores.transposed(), key, query);
      }
      if (huge) terms.shift(p_t, 0, tile_scale);
      terms.exponentiate(p_t, 0, huge ? 1 : tile_scale);
      if constexpr (kDropout) {
        for_dropped<true>(p_t, DropoutMask(call.dropout, sequence.index, head), key, query,
                          [](float& p) { p = -p; });
      }
      await_products<0>(ds_t);
      terms.template score_gradients<kDropout>(p_t, ds_t, 0, keep_scale);
      auto p_rounded = p_t.template rounded<T>();
      auto ds_rounded = ds_t.template rounded<T>();
      pin(p_rounded);
      shared.ds_t[shared.ds_pipeline.stage(steps + 1)].put(ds_rounded, warp_row);
      if (tile.done()) shared.v_pipeline.release(works);

      Dq dq;
      start_product<T, 2 * kQueries, true>(dv, p_rounded, shared.d_o[stage].columns());
      shared.ds_pipeline.wait(steps);
      start_dq(dq, first ? works - 1 : works);
      start_product<T, 2 * kQueries, true>(dk, ds_rounded, shared.q[stage].columns());

      publish_shared_stores();
      ds_stored.arrive_as_warp();
      Barrier& dq_stored = shared.dq_pipeline[consumer].acquire(steps);
      await_products<1>(dq);
      hand_over(dq, dq_stored);
      shared.ds_pipeline.release(steps);
      if (first && works > 0) shared.k_pipeline.release(works - 1);
      await_products<0>(dv, dk, p_rounded, ds_rounded);
      shared.q_pipeline.release(steps);
    }
    works += has_steps ? 1 : 0;

    const auto write = [&](Accumulator<16, D>& sums, const Strided& to) {
      sums.template rounded<T>().write(to.at<T>(sequence.index, sequence.first_key + key, work.kv_head),
                                       to.row, sequence.scores.columns - key, call.dim);
    };
    dk.scale(scale);
    if constexpr (kDropout) dv.scale(keep_scale);
    write(dk, call.dk);
    write(dv, call.dv);
  });

  Dq dq;
  shared.ds_pipeline.wait(steps);
  start_dq(dq, works - 1);
  await_products<0>(dq);
  hand_over(dq, shared.dq_pipeline[consumer].acquire(steps));
}

template <class T, class Shared>
__global__ void __launch_bounds__(384, 1)
    flash3_backward_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ TensorMaps maps,
                           const __grid_constant__ BackwardWorkspace workspace,
                           const __grid_constant__ Schedule schedule, float scale) {
  auto& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.queue.init(kWarps + 2);
    for (auto& pipeline : shared.dq_pipeline) pipeline.init(4, 1);
    shared.k_pipeline.init(1, kWarps);
    shared.v_pipeline.init(1, kWarps);
    shared.q_pipeline.init(1, kWarps);
    shared.ds_pipeline.init(kWarps, kWarps);
  }
  const auto helpers = [&](int warp) {
    if (threadIdx.x == 0) produce(shared, call, maps, workspace, schedule);
    if (warp >= 2) carry_dq(shared, call, workspace, warp - 2);
  };
  split_roles<2, 40>(
      helpers, [&](int consumer, int warp) { consume<T>(shared, call, workspace, scale, consumer, warp); });
}

template <class T, class Shared>
void launch_backward(const FusedCall& call, const BackwardMemory& memory) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  const int64_t streamed_bytes = int64_t{8} * call.queries * call.dim * call.group();  // Q, dO and dQ
  const Schedule schedule(call.batch, call.kv_heads, ceil_div(call.keys, kKeys), streamed_bytes);
  const TensorMaps maps{tensor_map(call, call.q, call.query_rows, call.heads, Shared::kQueries),
                        tensor_map(call, call.k, call.key_rows, call.kv_heads, kKeys),
                        tensor_map(call, call.v, call.key_rows, call.kv_heads, kKeys),
                        tensor_map(call, call.d_o, call.query_rows, call.heads, Shared::kQueries)};
  with_backward_workspace(
      call, memory, Shared::kQueries, kKeys, /*zero_dq=*/bool(call.rules.mask),
      [&](const BackwardWorkspace& workspace) {
        launch(flash3_backward_kernel<T, Shared>,
               {std::min(schedule.size(), properties().multiprocessors), 384, sizeof(Shared)}, call, maps,
               workspace, schedule, float(call.scale));
      });
}

}  // namespace

void Flash3Backward::cuda() const {
  if (call.batch == 0) return;
  dispatch_flash3(
      call, [&]<class T, int D, Extra kExtra>() { launch_backward<T, Shared<D, kExtra>>(call, memory); });
}

}  // namespace ft::detail
