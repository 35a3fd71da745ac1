// FlashAttention-3 backward. As in flash2, a block owns 128 keys, with their dK and dV in registers, and
// streams Q and dO past them; each of two consumers has 64 of the keys. dQ needs dS from both. So that
// neither waits for the other, a tile's dQ is computed one step late, and the two drift apart to share the
// tensor cores. Each consumer computes half of that dQ, and a helper warp carries it from shared memory to
// the workspace.
#include "flashtape/ops/attention/flash3/backward.cuh"
#include "flashtape/ops/attention/flash3/staged_bias.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;
using namespace gpu::hopper::backward;

template <int kHeadSize, Extra kWith>
struct Shared {
  static constexpr bool kDropout = kWith == Extra::dropout, kRules = kWith == Extra::rules,
                        kRuns = kWith != Extra::none;
  static constexpr bool kRelative = kWith == Extra::relative;
  static constexpr int D = kHeadSize, kKeys = 128;
  static constexpr int kQueries = 8192 / D;  // S^T and dP^T get the registers that dK and dV leave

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

// Whether all blocks add their dQ to zeros. If not, the first block to reach a tile stores, which spares a
// pass of zeros, and the others wait for it. That costs more than it saves under a pattern or a mask, where
// the first may be far behind the others, and on long rows at a head size of 128, where ending its turns
// slows the first block down.
bool starts_from_zeros(const Problem& p) {
  const int keys = p.packed() ? p.key_rows / p.batch : p.keys;
  const int seen = BandedMatrix::make(keys, keys, p.band(keys, keys)).columns_of(keys / 2).size();
  return !deterministic() && (p.rules.has_pattern || p.rules.mask || (p.dim > 64 && seen >= 2048));
}

// Follows a consumer through its steps. In deterministic mode, a block waits for all before it, and then
// adds.
template <class Shared>
__device__ void carry_dq(Shared& shared, const FusedCall& call, const BackwardWorkspace& workspace,
                         int consumer) {
  unsigned steps = 0;
  int64_t row = 0;  // of the step before
  int turn = 0;
  // Other blocks wait for the end of a turn, so all else is done `meanwhile`, as the copy runs.
  const auto carry = [&](auto meanwhile) {
    const bool real = steps > 0 && lane() == 0;
    const int64_t ticket = row + 32 * consumer;
    float* to = workspace.dq_at<Shared::D>(row + Shared::dq_row(consumer), Shared::dq_column(consumer));
    const bool adds = turn > 0 || workspace.zeroed;
    if (real) workspace.await_turn(ticket, workspace.in_order ? turn : min(turn, 1));
    shared.dq_pipeline[consumer].wait(steps);
    if (real) {
      publish_shared_stores();
      unrolled<4>(
          [&](int warp) { store_block(to + 16 * Shared::D * warp, shared.dq[consumer][warp], adds); });
    }
    __syncwarp();
    meanwhile();
    if (real) await_blocks_read();
    shared.dq_pipeline[consumer].release(steps++);
    if (real && (!adds || workspace.in_order)) {
      await_blocks_written();
      workspace.end_turn(ticket);
    }
  };
  shared.queue.consume([&](const Work& work) {
    for (auto tile = tiles_of<Shared>(call, work); !tile.done();) {
      carry([&] {
        row = workspace.layout.first_row(call, work.sequence, tile.head) + tile.query();
        if (!workspace.zeroed)
          turn = turn_of<Shared::kQueries, Shared::kKeys, Shared::kRuns>(call, work.sequence, work.kv_head,
                                                                         tile.query(), work.key);
        tile.advance();
      });
    }
  });
  carry([] {});
  await_blocks_written();
}

// One warp of a consumer, with its 16 keys.
template <class T, class Shared>
struct Consumer {
  static constexpr int D = Shared::D, kQueries = Shared::kQueries;
  static constexpr bool kDropout = Shared::kDropout;
  using Scores = Accumulator<16, kQueries>;  // transposed: keys down, and queries across
  using Dq = Accumulator<16, Shared::kDqColumns>;

  // The gradients of the Work at hand.
  struct KeyGradients {
    Accumulator<16, D> dk{}, dv{};
  };

  // One tile of queries of one head.
  struct Step {
    int head, query;
    const CellBits* bits;
    bool first, last;  // of its Work
  };

  Shared& shared;
  const FusedCall& call;
  const BackwardWorkspace& workspace;
  float scale;
  int consumer, warp;
  int warp_row = 64 * consumer + 16 * warp;
  float keep_scale = kDropout ? call.dropout.keep_scale() : 1;
  unsigned works = 0, steps = 0;

  // Step n reads the dS that step n - 1 stored. Step 0 reads whatever is there, and its dQ goes nowhere.
  __device__ void run() {
    shared.ds_pipeline.acquire(0).arrive_as_warp();
    shared.queue.consume([&](const Work& work) { take(work); });

    Dq dq;
    shared.ds_pipeline.wait(steps);
    start_dq(dq, works - 1);
    await_products<0>(dq);
    hand_over(dq, shared.dq_pipeline[consumer].acquire(steps));
  }

  __device__ void take(const Work& work) {
    const int key = work.key + warp_row;
    const Range unmasked = work.sequence.scores.transposed().columns_of_all(key, 16);
    KeyGradients sums;
    auto tile = tiles_of<Shared>(call, work);
    const bool has_steps = !tile.done();
    if (has_steps) shared.k_pipeline.wait(works);
    for (bool first = true; !tile.done(); ++steps, first = false) {
      Scores p_t, ds_t;
      const uint32_t shifts = start_scores(p_t, ds_t, first);
      Step step{tile.head, tile.query(), tile.bits(), first};
      tile.advance();
      step.last = tile.done();
      const bool huge = __any_sync(~0U, shifts != 0);
      Barrier& ds_stored = shared.ds_pipeline.acquire(steps + 1);
      recompute(p_t, ds_t, work.sequence, key, unmasked, step, huge);
      auto p_rounded = p_t.template rounded<T>();
      pin(p_rounded);
      if constexpr (Shared::kRelative) rules_for(p_t, work.sequence, key, step).add_relative_gradient(ds_t);
      add_gradients(sums, p_rounded, ds_t, step, ds_stored);
    }
    works += has_steps ? 1 : 0;

    sums.dk.scale(scale);
    if constexpr (kDropout) sums.dv.scale(keep_scale);
    write_keys<T>(sums.dk, call, call.dk, work, key);
    write_keys<T>(sums.dv, call, call.dv, work, key);
  }

  __device__ int stage() const { return shared.q_pipeline.stage(steps); }
  __device__ auto& next_ds() const { return shared.ds_t[shared.ds_pipeline.stage(steps + 1)]; }

  // Starts S^T = K Q^T and dP^T = V dO^T. Returns RowTerms::lane_shifts, read before the products keep shared
  // memory busy.
  __device__ uint32_t start_scores(Scores& s_t, Scores& dp_t, bool first) const {
    shared.q_pipeline.wait(steps);
    const uint32_t shifts = shared.terms[stage()].lane_shifts();
    start_product<T, 2 * D, false>(s_t, shared.k[shared.k_pipeline.stage(works)].rows(64 * consumer),
                                   shared.q[stage()].rows());
    if (first) shared.v_pipeline.wait(works);
    start_product<T, 2 * D, false>(dp_t, shared.v.rows(64 * consumer), shared.d_o[stage()].rows());
    return shifts;
  }

  // Waits for S^T and dP^T, and turns them into P^T and dS^T.
  __device__ void recompute(Scores& p_t, Scores& ds_t, const Sequence& sequence, int key, Range unmasked,
                            const Step& step, bool huge) const {
    const auto& terms = shared.terms[stage()];
    float tile_scale = scale;
    if constexpr (Shared::kRules) {
      tile_scale = await_and_apply_rules(p_t, ds_t, sequence, key, step);
    } else if constexpr (Shared::kRelative) {
      auto rules = rules_for(p_t, sequence, key, step);
      await_products<0>(p_t, ds_t);
      rules.add_relative_bias();
      rules.finish(step.bits);
      tile_scale = rules.scale;
    } else {
      const PatternBits<16> pattern(step.bits, key, step.query);
      await_products<1>(p_t);
      mask(p_t, sequence.scores.transposed(), key, step.query, !unmasked.covers(step.query, kQueries),
           pattern);
    }
    if (huge) terms.shift(p_t, 0, tile_scale);
    terms.exponentiate(p_t, 0, huge ? 1 : tile_scale);
    if constexpr (kDropout) {
      for_dropped<true>(p_t, DropoutMask(call.dropout, sequence.index, step.head), key, step.query,
                        [](float& p) { p = -p; });
    }
    await_products<0>(ds_t);
    terms.template score_gradients<kDropout>(p_t, ds_t, 0, keep_scale);
  }

  __device__ FragmentRules<true, 16, kQueries> rules_for(Scores& s_t, const Sequence& sequence, int key,
                                                         const Step& step) const {
    return {s_t,
            call.rules.of(sequence.index, step.head, sequence.diagonal),
            sequence.scores.transposed(),
            key,
            step.query,
            scale};
  }

  // Returns the scale that the scores then stand under.
  __device__ float await_and_apply_rules(Scores& s_t, Scores& dp_t, const Sequence& sequence, int key,
                                         const Step& step) const {
    // The bias lands where this warp's dS will, which is free from here on.
    const auto bias = [&](int slab) { return StagedBias<64, 16>(next_ds().chunks[slab][warp_row]); };
    auto rules = rules_for(s_t, sequence, key, step);
    if (call.rules.bias) {
      unrolled<kQueries / 64>([&](int slab) {
        bias(slab).start(rules.rules.bias, sequence.scores, step.query + 64 * slab, key);
      });
    }
    await_products<0>(s_t, dp_t);
    // No registers are left for the cap's slopes, so they go into dP - delta at once.
    const auto& terms = shared.terms[stage()];
    rules.cap([&](int r, int c, float slope) {
      const float delta = terms.of_column(terms.kDelta, 0, c);
      dp_t.at(r, c) = fmaf(dp_t.at(r, c) - delta, slope, delta);
    });
    if (call.rules.bias) {
      unrolled<kQueries / 64>([&](int slab) { bias(slab).template add_to<T>(s_t, 64 * slab, rules.scale); });
      rules.scale = 1;
      __syncwarp();
    }
    rules.finish(step.bits);
    return rules.scale;
  }

  // dV += P^T dO and dK += dS^T Q, with the dQ of the step before between them.
  __device__ void add_gradients(KeyGradients& sums, Operand<16, kQueries>& p_rounded, Scores& ds_t,
                                const Step& step, Barrier& ds_stored) const {
    auto ds_rounded = ds_t.template rounded<T>();
    next_ds().put(ds_rounded, warp_row);
    if (step.last) shared.v_pipeline.release(works);

    Dq dq;
    start_product<T, 2 * kQueries, true>(sums.dv, p_rounded, shared.d_o[stage()].columns());
    shared.ds_pipeline.wait(steps);
    start_dq(dq, step.first ? works - 1 : works);
    start_product<T, 2 * kQueries, true>(sums.dk, ds_rounded, shared.q[stage()].columns());

    publish_shared_stores();
    ds_stored.arrive_as_warp();
    Barrier& dq_stored = shared.dq_pipeline[consumer].acquire(steps);
    await_products<1>(dq);
    hand_over(dq, dq_stored);
    shared.ds_pipeline.release(steps);
    if (step.first && works > 0) shared.k_pipeline.release(works - 1);
    await_products<0>(sums.dv, sums.dk, p_rounded, ds_rounded);
    shared.q_pipeline.release(steps);
  }

  // This consumer's half of dQ = dS K, with the K of the Work that has this number.
  __device__ void start_dq(Dq& dq, unsigned work) const {
    const auto ds = shared.ds_t[shared.ds_pipeline.stage(steps)].columns(Shared::dq_row(consumer));
    start_product<T, 2 * Shared::kKeys, false>(
        dq, ds, shared.k[shared.k_pipeline.stage(work)].columns(Shared::dq_column(consumer)));
  }

  __device__ void hand_over(const Dq& dq, Barrier& ready) const {
    unrolled<Shared::kDqColumns / 8>([&](int n) {
      const auto& x = dq.block[0][n];
      shared.dq[consumer][warp][n][lane()] = {x[0], x[1], x[2], x[3]};
    });
    ready.arrive_as_warp();
  }
};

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
  split_roles<2, 40>(helpers, [&](int consumer, int warp) {
    Consumer<T, Shared>{shared, call, workspace, scale, consumer, warp}.run();
  });
}

}  // namespace

void Flash3Backward::cuda() const {
  if (call.batch == 0) return;
  dispatch_flash3(call, [&]<class T, int D, Extra kExtra>() {
    if constexpr (D == 256) {
      launch_large_heads(call, memory);
    } else {
      using S = Shared<D, kExtra>;
      with_backward_workspace(call, memory, S::kQueries, starts_from_zeros(call),
                              [&](const BackwardWorkspace& workspace) {
                                launch_backward<S>(flash3_backward_kernel<T, S>, call, workspace,
                                                   schedule_of_keys(call, S::kKeys));
                              });
    }
  });
}

}  // namespace ft::detail
