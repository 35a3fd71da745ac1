// FlashAttention-3 backward at a head size of 256, as two kernels. A block has room for only 64 keys here, so
// adding up dQ across blocks would take longer than computing S and dP a second time.
//
// In the first kernel, a block owns 64 keys. One consumer has no room for both dK and dV, so the two divide
// the formulas instead of the keys:
//   the first computes S^T = K Q^T, from it P^T, and dV += P^T dO;
//   the second computes dP^T = V dO^T, with the first one's P^T then dS^T, and dK += dS^T Q.
// In the second kernel, as in forward, each consumer owns 64 queries while K and V stream past: dQ += dS K.
#include "flashtape/ops/attention/flash3/backward.cuh"

namespace ft::detail::gpu::hopper::backward {
namespace {

constexpr int kHeadSize = 256, kSide = 64;  // of a consumer's tile of scores
using Scores = Accumulator<16, kSide>;
using Sums = Accumulator<16, kHeadSize>;

struct KeysShared {
  static constexpr int kKeys = kSide, kQueries = kSide;
  static constexpr bool kRuns = true;

  Tile<kKeys, 2 * kHeadSize> k[1], v;
  Tile<kQueries, 2 * kHeadSize> q[2], d_o[2];
  Pack<float, 4> p_t[4][kQueries / 8][32];  // by warp, block and lane
  RowTerms<kQueries> terms[2];
  Pipeline<1> k_pipeline, v_pipeline;
  Pipeline<2, true> q_pipeline;
  Pipeline<1, true> p_pipelines[4];  // between the warps that have the same keys
  WorkQueue<Work> queue;
};

// One warp of a consumer, with its 16 keys. Its scores are transposed: keys down, and queries across.
template <class T>
struct KeysConsumer {
  KeysShared& shared;
  const FusedCall& call;
  const BackwardWorkspace& workspace;
  float scale;
  bool owns_dv;
  int warp;
  unsigned works = 0, steps = 0;

  __device__ Pipeline<1>& own_pipeline() const { return owns_dv ? shared.k_pipeline : shared.v_pipeline; }

  __device__ void take(const Work& work) {
    const int key = work.key + 16 * warp;
    Sums sums{};  // dV or dK
    if (auto tile = tiles_of<KeysShared>(call, work); !tile.done()) {
      own_pipeline().wait(works);
      for (; !tile.done(); ++steps) step(sums, work.sequence, key, tile);
      ++works;
    }
    sums.scale(owns_dv ? 1 : scale);
    write_keys<T>(sums, call, owns_dv ? call.dv : call.dk, work, key);
  }

  __device__ void step(Sums& sums, const Sequence& sequence, int key, QueryTiles<kSide, true>& tile) const {
    const int stage = shared.q_pipeline.stage(steps), query = tile.query();
    const auto &q = shared.q[stage], &d_o = shared.d_o[stage];
    const auto& terms = shared.terms[stage];
    Scores x;
    shared.q_pipeline.wait(steps);
    const uint32_t shifts = terms.lane_shifts();
    start_product<T, 2 * kHeadSize, false>(x, (owns_dv ? shared.k[0] : shared.v).rows(),
                                           (owns_dv ? q : d_o).rows());
    const PatternBits<16> pattern(tile.bits(), key, query);
    tile.advance();
    await_products<0>(x);
    if (tile.done()) own_pipeline().release(works);
    if (owns_dv) {
      const BandedMatrix scores_t = sequence.scores.transposed();
      mask(x, scores_t, key, query, !scores_t.keeps_all(key, 16, query, kSide), pattern);
      make_probabilities(x, terms, __any_sync(~0U, shifts != 0));
    } else {
      make_score_gradients(x, terms);
    }

    auto rounded = x.template rounded<T>();
    pin(rounded);
    start_product<T, 2 * kSide, true>(sums, rounded, (owns_dv ? d_o : q).columns());
    await_products<0>(sums, rounded);
    shared.q_pipeline.release(steps);
  }

  // Turns S^T into P^T, and hands that to the other consumer too.
  __device__ void make_probabilities(Scores& s_t, const RowTerms<kSide>& terms, bool huge) const {
    if (huge) terms.shift(s_t, 0, scale);
    terms.exponentiate(s_t, 0, huge ? 1 : scale);
    Barrier& stored = shared.p_pipelines[warp].acquire(steps);
    unrolled<kSide / 8>([&](int n) {
      const auto& x = s_t.block[0][n];
      shared.p_t[warp][n][lane()] = {x[0], x[1], x[2], x[3]};
    });
    stored.arrive();
  }

  // Turns dP^T into dS^T.
  __device__ void make_score_gradients(Scores& dp_t, const RowTerms<kSide>& terms) const {
    Scores p_t;
    shared.p_pipelines[warp].wait(steps);
    unrolled<kSide / 8>([&](int n) {
      const Pack<float, 4> block = shared.p_t[warp][n][lane()];
      unrolled<4>([&](int i) { p_t.block[0][n][i] = block.at[i]; });
    });
    shared.p_pipelines[warp].release(steps);
    terms.template score_gradients<false>(p_t, dp_t, 0, 1);
  }
};

template <class T>
__global__ void __launch_bounds__(384, 1)
    flash3_dk_dv_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ TensorMaps maps,
                        const __grid_constant__ BackwardWorkspace workspace,
                        const __grid_constant__ Schedule schedule, float scale) {
  auto& shared = shared_memory<KeysShared>();
  if (threadIdx.x == 0) {
    shared.queue.init(kWarps);
    shared.k_pipeline.init(1, 4);
    shared.v_pipeline.init(1, 4);
    shared.q_pipeline.init(1, kWarps);
    for (auto& pipeline : shared.p_pipelines) pipeline.init(32, 1);
  }
  split_roles<2, 40>(
      [&](int) {
        if (threadIdx.x == 0) produce(shared, call, maps, workspace, schedule);
      },
      [&](int consumer, int warp) {
        KeysConsumer<T> state{shared, call, workspace, scale, consumer == 0, warp};
        shared.queue.consume([&](const Work& work) { state.take(work); });
      });
}

// A tile of queries, and the keys that it sees.
struct QueriesWork {
  Sequence sequence;
  int head, query;
  TileWalk<kSide> keys;
};

struct QueriesShared {
  static constexpr int kKeys = kSide, kQueries = 2 * kSide;

  Tile<kQueries, 2 * kHeadSize> q, d_o;
  Tile<kKeys, 2 * kHeadSize> k[2], v;  // V is done with halfway through a step
  Pipeline<1> q_pipeline, v_pipeline;
  Pipeline<2> k_pipeline;
  WorkQueue<QueriesWork> queue;
};

__device__ void produce_keys(QueriesShared& shared, const FusedCall& call, const TensorMaps& maps,
                             const Schedule& schedule) {
  constexpr int kQueries = QueriesShared::kQueries;
  const auto describe = [&](unsigned index, QueriesWork& work) {
    const Schedule::Work tile = schedule[index];
    const Sequence s = call.sequence(tile.sequence);
    const int query = round_up(s.scores.rows, kQueries) - (tile.rank + 1) * kQueries;
    if (query < 0) return false;
    const CellRun* line = call.rules.by_query.last_run(s.index, tile.head / call.group(), query);
    work = {s, tile.head, query, {s.scores.columns_of(query, kQueries), line}};
    return true;
  };
  unsigned works = 0, steps = 0;
  shared.queue.produce(&next_tile, schedule.size(), describe, [&](const QueriesWork& work) {
    const int batch = call.packed() ? 0 : work.sequence.index;
    for (TileWalk<kSide> tile = work.keys; !tile.done(); tile.advance(), ++steps) {
      const Corner keys{batch, work.head / call.group(), work.sequence.first_key + tile.position};
      shared.k[shared.k_pipeline.stage(steps)].load(
          maps.k, keys, shared.k_pipeline.acquire(steps).expecting(sizeof(shared.v)));
      if (tile.position == work.keys.position) {
        const Corner queries{batch, work.head, work.sequence.first_query + work.query};
        shared.q.prefetch(maps.q, queries);
        shared.d_o.prefetch(maps.d_o, queries);
        Barrier& ready = shared.q_pipeline.acquire(works++).expecting(2 * sizeof(shared.q));
        shared.q.load(maps.q, queries, ready);
        shared.d_o.load(maps.d_o, queries, ready);
      }
      shared.v.load(maps.v, keys, shared.v_pipeline.acquire(steps).expecting(sizeof(shared.v)));
    }
  });
}

// One warp of a consumer, with its 16 queries.
template <class T>
struct QueriesConsumer {
  using Terms = RowTerms<kSide>;

  // The RowTerms of a lane's two rows.
  struct LaneTerms {
    float of[Terms::kCount][2] = {};
  };

  QueriesShared& shared;
  const FusedCall& call;
  const BackwardWorkspace& workspace;
  float scale;
  int consumer, warp;
  unsigned works = 0, steps = 0;

  __device__ void take(const QueriesWork& work) {
    const Sequence& sequence = work.sequence;
    const int query = work.query + kSide * consumer + 16 * warp;
    Sums dq{};
    if (TileWalk<kSide> keys = work.keys; !keys.done()) {
      const LaneTerms terms = terms_of(work);
      shared.q_pipeline.wait(works);
#pragma unroll 1
      for (; !keys.done(); ++steps) step(dq, terms, sequence.scores, query, keys);
      ++works;
    }
    dq.scale(scale);
    dq.template rounded<T>().write(call.dq.at<T>(sequence.index, sequence.first_query + query, work.head),
                                   call.dq.row, sequence.scores.rows - query, call.dq.size);
  }

  __device__ LaneTerms terms_of(const QueriesWork& work) const {
    const int query = work.query + kSide * consumer;
    LaneTerms terms;
    if (query >= work.sequence.scores.rows) return terms;
    const Terms& all =
        *workspace.terms_at<kSide>(workspace.layout.first_row(call, work.sequence, work.head) + query);
    unrolled<2 * Terms::kCount>(
        [&](int i) { terms.of[i / 2][i % 2] = all.term[i / 2][16 * warp + i % 2 * 8 + lane_row()]; });
    return terms;
  }

  __device__ void step(Sums& dq, const LaneTerms& terms, const BandedMatrix& scores, int query,
                       TileWalk<kSide>& keys) const {
    const int key = keys.position;
    const auto& k = shared.k[shared.k_pipeline.stage(steps)];
    Scores p, ds;
    shared.k_pipeline.wait(steps);
    start_product<T, 2 * kHeadSize, false>(p, shared.q.rows(kSide * consumer), k.rows());
    shared.v_pipeline.wait(steps);
    start_product<T, 2 * kHeadSize, false>(ds, shared.d_o.rows(kSide * consumer), shared.v.rows());

    const PatternBits<16> pattern(keys.bits(), query, key);
    keys.advance();
    await_products<1>(p);
    mask(p, scores, query, key, !scores.keeps_all(query, 16, key, kSide), pattern);
    p.each([&](float& x, int r, int) {
      x = fast_exp2(
          fmaf(__fmul_rn(x, scale) - terms.of[Terms::kShift][r], kLog2E, terms.of[Terms::kOffset][r]));
    });
    await_products<0>(ds);
    shared.v_pipeline.release(steps);
    if (keys.done()) shared.q_pipeline.release(works);
    ds.each([&](float& x, int r, int c) { x = p.at(r, c) * (x - terms.of[Terms::kDelta][r]); });

    auto rounded = ds.template rounded<T>();
    pin(rounded);
    start_product<T, 2 * kSide, true>(dq, rounded, k.columns());
    await_products<0>(dq, rounded);
    shared.k_pipeline.release(steps);
  }
};

template <class T>
__global__ void __launch_bounds__(384, 1)
    flash3_dq_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ TensorMaps maps,
                     const __grid_constant__ BackwardWorkspace workspace,
                     const __grid_constant__ Schedule schedule, float scale) {
  auto& shared = shared_memory<QueriesShared>();
  if (threadIdx.x == 0) {
    shared.queue.init(kWarps);
    shared.q_pipeline.init(1, kWarps);
    shared.k_pipeline.init(1, kWarps);
    shared.v_pipeline.init(1, kWarps);
  }
  split_roles<2, 40>(
      [&](int) {
        if (threadIdx.x == 0) produce_keys(shared, call, maps, schedule);
      },
      [&](int consumer, int warp) {
        QueriesConsumer<T> state{shared, call, workspace, scale, consumer, warp};
        shared.queue.consume([&](const QueriesWork& work) { state.take(work); });
      });
}

}  // namespace

void launch_large_heads(const FusedCall& call, const BackwardMemory& memory) {
  const int64_t kv_bytes = int64_t{4} * call.keys * call.dim / call.group();
  const Schedule of_queries(call.batch, call.heads, ceil_div(call.queries, QueriesShared::kQueries), kv_bytes,
                            call.rules.by_query);
  dispatch_kernel<kHeadSize>(call, [&]<class T, int>() {
    with_backward_workspace(call, memory, kSide, /*zero_dq=*/false, [&](const BackwardWorkspace& workspace) {
      launch_backward<KeysShared>(flash3_dk_dv_kernel<T>, call, workspace, schedule_of_keys(call, kSide));
      launch_backward<QueriesShared>(flash3_dq_kernel<T>, call, workspace, of_queries);
    });
  });
}

}  // namespace ft::detail::gpu::hopper::backward
