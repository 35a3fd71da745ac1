// FlashAttention-3 backward. As in flash2, a block owns 128 keys, with their dK and dV in registers, and streams
// Q and dO past them; each of two consumers has 64 of the keys. dQ needs dS from both. So that neither waits for
// the other, a tile's dQ is computed one step late, and the two can take turns at the tensor cores.
#include "flashtape/ops/attention/flash3/wgmma.cuh"
#include "flashtape/ops/attention/tensor_core.cuh"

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

template <int D_, int kQueries_, int kStages_, bool kBulk_>
struct Shared {
  static constexpr int D = D_, kQueries = kQueries_, kStages = kStages_;
  static constexpr bool kBulk = kBulk_;
  static constexpr int kDqColumns = kQueries == 128 ? D : D / 2;  // of 64 rows, for each consumer

  Tile<kKeys, 2 * D> k[2], v;  // the last step's dQ still reads the last Work's K
  Tile<kQueries, 2 * D> q[kStages], d_o[kStages];
  Tile<kKeys, 2 * kQueries> ds_t[2];
  Pack<float, 4> dq[kWarps][kBulk ? kDqColumns / 8 : 1][kBulk ? 32 : 1];
  RowTerms<kQueries> terms[kStages];
  Pipeline<2> k_pipeline, ds_pipeline;
  Pipeline<1> v_pipeline;
  Pipeline<kStages> q_pipeline;
  WorkQueue<Work> queue;
};

__device__ unsigned next_tile = 0;

template <class Shared>
__device__ void produce(Shared& shared, const FusedCall& call, const TensorMaps& maps, const BackwardWorkspace& workspace, const Schedule& schedule) {
  constexpr int kQueries = Shared::kQueries;
  const auto describe = [&](unsigned index, Work& work) {
    const Schedule::Work tile = schedule[index];
    work = {call.sequence(tile.sequence), tile.head, tile.rank * kKeys};
    return work.key < work.sequence.scores.columns;
  };
  unsigned works = 0, steps = 0;
  shared.queue.produce(&next_tile, schedule.size(), describe, [&](const Work& work) {
    const Sequence& s = work.sequence;
    QueryTiles<kQueries> tile(call, s.scores.transposed(), work.kv_head, work.key, kKeys);
    if (tile.done()) return;
    const auto keys = [&] { return Corner{call.packed() ? 0 : s.index, work.kv_head, s.first_key + work.key}; };
    shared.v.prefetch(maps.v, keys());
    Barrier& k_ready = shared.k_pipeline.acquire(works);
    k_ready.arrive_expecting(sizeof(shared.v));
    shared.k[shared.k_pipeline.stage(works)].load(maps.k, keys(), k_ready);
    for (bool first = true; !tile.done(); tile.advance(), ++steps, first = false) {
      const int stage = shared.q_pipeline.stage(steps);
      const Corner queries{call.packed() ? 0 : s.index, tile.head, s.first_query + tile.query};
      Barrier& ready = shared.q_pipeline.acquire(steps);
      ready.arrive_expecting(2 * sizeof(shared.q[0]) + sizeof(shared.terms[0]));
      shared.q[stage].load(maps.q, queries, ready);
      shared.d_o[stage].load(maps.d_o, queries, ready);
      load_block(shared.terms[stage], workspace.terms_at<kQueries>(workspace.layout.first_row(call, s, tile.head) + tile.query), ready);
      if (!first) continue;
      Barrier& v_ready = shared.v_pipeline.acquire(works++);  // last, because it is freed last
      v_ready.arrive_expecting(sizeof(shared.v));
      shared.v.load(maps.v, keys(), v_ready);
    }
  });
}

// A warp's part of dQ, from one step after its dS was stored until it has been added to the workspace.
template <class T, class Shared>
class LateDq {
 public:
  __device__ LateDq(Shared& shared, const BackwardWorkspace& workspace, int consumer, int warp)
      : shared_(shared), workspace_(workspace), consumer_(consumer), warp_(warp) {}

  using Sums = Accumulator<16, Shared::kDqColumns>;

  // Of the step before `step`. Before the first there is none: the product then runs on whatever is there.
  __device__ void start(Sums& dq, unsigned step) {
    if (step > 0) shared_.ds_pipeline.wait(step - 1);
    const auto ds = shared_.ds_t[shared_.ds_pipeline.stage(step - 1)].columns(first_row());
    start_product<T, 2 * kKeys, false>(dq, ds, shared_.k[k_stage_].columns(first_column()));
  }

  __device__ void add(Sums& dq, unsigned step) {
    if (step == 0) return;
    shared_.ds_pipeline.release(step - 1);
    float* to = workspace_.dq_at<Shared::D>(row_, first_column());
    const int64_t ticket = row_ + (first_column() > 0 ? 8 : 0);
    if (workspace_.turns != nullptr) {
      end_turn();
      if (lane() == 0) workspace_.await_turn(ticket, turn_);
      __syncwarp();
      open_ticket_ = ticket;
    }
    if constexpr (Shared::kBulk) {
      auto& staging = shared_.dq[4 * consumer_ + warp_];
      asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      __syncwarp();
      unrolled<Shared::kDqColumns / 8>([&](int n) {
        const auto& x = dq.block[0][n];
        staging[n][lane()] = {x[0], x[1], x[2], x[3]};
      });
      publish_shared_stores();
      __syncwarp();
      if (lane() == 0) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\ncp.async.bulk.commit_group;"
                     ::"l"(to), "r"(shared_address(&staging)), "n"(sizeof(staging)) : "memory");
      }
    } else {
      add_fragment<Shared::D>(to, dq);
    }
  }

  // Where the dQ of the step that has just stored its dS goes.
  __device__ void aim(int64_t tile_row, int turn, int k_stage) {
    row_ = tile_row + first_row() + 16 * warp_;
    turn_ = turn;
    k_stage_ = k_stage;
  }

  // A turn ends only when the next begins, by when its addition has long landed.
  __device__ void end_turn() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    if (open_ticket_ >= 0 && lane() == 0) workspace_.end_turn(open_ticket_);
  }

 private:
  __device__ int first_row() const { return Shared::kQueries == 128 ? 64 * consumer_ : 0; }
  __device__ int first_column() const { return Shared::kQueries == 128 ? 0 : Shared::kDqColumns * consumer_; }

  Shared& shared_;
  const BackwardWorkspace& workspace_;
  int consumer_, warp_;
  int64_t row_ = 0, open_ticket_ = -1;
  int turn_ = 0, k_stage_ = 0;
};

template <class T, bool kDropout, class Shared>
__device__ void consume(Shared& shared, const FusedCall& call, const BackwardWorkspace& workspace, float scale, int consumer, int warp, int variant) {
  constexpr int D = Shared::D, kQueries = Shared::kQueries;
  const int warp_row = 64 * consumer + 16 * warp;
  const float keep_scale = kDropout ? call.dropout.keep_scale() : 1;
  const Turns<2> turns(consumer);
  LateDq<T, Shared> late(shared, workspace, consumer, warp);
  unsigned works = 0, steps = 0;

  shared.queue.consume([&](const Work& work) {
    const Sequence& sequence = work.sequence;
    Accumulator<16, D> dk{}, dv{};
    QueryTiles<kQueries> tile(call, sequence.scores.transposed(), work.kv_head, work.key, kKeys);
    const bool has_steps = !tile.done();
    for (bool first = true; !tile.done(); ++steps, first = false) {
      const int stage = shared.q_pipeline.stage(steps);
      const auto& terms = shared.terms[stage];
      Accumulator<16, kQueries> p_t, ds_t;
      if (first) shared.k_pipeline.wait(works);
      shared.q_pipeline.wait(steps);
      start_product<T, 2 * D, false>(p_t, shared.k[shared.k_pipeline.stage(works)].rows(64 * consumer), shared.q[stage].rows());
      if (first) shared.v_pipeline.wait(works);
      start_product<T, 2 * D, false>(ds_t, shared.v.rows(64 * consumer), shared.d_o[stage].rows());
      if (variant == 1 && steps > 0) turns.pass();

      const int head = tile.head, query = tile.query, key = work.key + warp_row;
      tile.advance();
      const bool huge = terms.any_huge();
      const bool on_edge = !sequence.scores.keeps_all(query, kQueries, key, 16);
      await_products<1>(p_t);
      if (on_edge) mask(p_t, sequence.scores.transposed(), key, query);
      terms.probabilities(p_t, 0, scale, huge);
      if constexpr (kDropout) {
        for_dropped<true>(p_t, DropoutMask(call.dropout, sequence.index, head), key, query, [](float& p) { p = -p; });
      }
      pin(p_t);
      await_products<0>(ds_t);
      if (tile.done()) shared.v_pipeline.release(works);
      terms.template score_gradients<kDropout>(p_t, ds_t, 0, keep_scale);
      auto p_rounded = p_t.template rounded<T>();
      auto ds_rounded = ds_t.template rounded<T>();
      Barrier& stored = shared.ds_pipeline.acquire(steps);
      shared.ds_t[shared.ds_pipeline.stage(steps)].put(ds_rounded, warp_row);
      pin(p_rounded);

      typename LateDq<T, Shared>::Sums dq;
      if (variant != 2) turns.await();
      start_product<T, 2 * kQueries, true>(dv, p_rounded, shared.d_o[stage].columns());
      late.start(dq, steps);
      start_product<T, 2 * kQueries, true>(dk, ds_rounded, shared.q[stage].columns());
      if (variant == 0) turns.pass();

      publish_shared_stores();
      stored.arrive_as_warp();

      await_products<1>(dq);
      if (first && works > 0) shared.k_pipeline.release(works - 1);
      late.add(dq, steps);
      const int turn = workspace.turns == nullptr ? 0 : (work.key - sequence.scores.columns_of(query, kQueries).begin / kKeys * kKeys) / kKeys;
      late.aim(workspace.layout.first_row(call, sequence, head) + query, turn, shared.k_pipeline.stage(works));
      await_products<0>(dv, dk, p_rounded, ds_rounded);
      shared.q_pipeline.release(steps);
    }
    works += has_steps ? 1 : 0;

    const int key = work.key + warp_row;
    const auto write = [&](Accumulator<16, D>& sums, const Strided& to) {
      sums.template rounded<T>().write(to.at<T>(sequence.index, sequence.first_key + key, work.kv_head), to.row, sequence.scores.columns - key, call.dim);
    };
    dk.scale(scale);
    if constexpr (kDropout) dv.scale(keep_scale);
    write(dk, call.dk);
    write(dv, call.dv);
  });

  if (variant == 1 && steps > 0) turns.pass();
  typename LateDq<T, Shared>::Sums dq;
  late.start(dq, steps);
  await_products<0>(dq);
  late.add(dq, steps);
  late.end_turn();
}

template <class T, bool kDropout, class Shared>
__global__ void __launch_bounds__(384, 1)
    flash3_backward_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ TensorMaps maps,
                           const __grid_constant__ BackwardWorkspace workspace, const __grid_constant__ Schedule schedule, float scale, int variant) {
  auto& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.queue.init(kWarps);
    shared.k_pipeline.init(1, kWarps);
    shared.v_pipeline.init(1, kWarps);
    shared.q_pipeline.init(1, kWarps);
    shared.ds_pipeline.init(kWarps, kWarps);
  }
  split_roles<2>([&] { produce(shared, call, maps, workspace, schedule); },
                 [&](int consumer, int warp) { consume<T, kDropout>(shared, call, workspace, scale, consumer, warp, variant); });
}

int knob(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }

template <class T, bool kDropout, class Shared>
void launch_backward(const FusedCall& call) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  const int64_t streamed_bytes = int64_t{8} * call.queries * call.dim * call.group();  // Q, dO and dQ
  const Schedule schedule(call.batch, call.kv_heads, ceil_div(call.keys, kKeys), streamed_bytes);
  const TensorMaps maps{tensor_map(call, call.q, call.query_rows, call.heads, Shared::kQueries),
                        tensor_map(call, call.k, call.key_rows, call.kv_heads, kKeys),
                        tensor_map(call, call.v, call.key_rows, call.kv_heads, kKeys),
                        tensor_map(call, call.d_o, call.query_rows, call.heads, Shared::kQueries)};
  with_backward_workspace(call, Shared::kQueries, Shared::D, [&](const BackwardWorkspace& workspace) {
    launch(flash3_backward_kernel<T, kDropout, Shared>, {std::min(schedule.size(), properties().multiprocessors), 384, sizeof(Shared)},
           call, maps, workspace, schedule, float(call.scale), knob("BTURN"));
  });
}

}  // namespace

void Flash3Backward::cuda() const {
  if (call.batch == 0) return;
  dispatch_kernel<64, 128>(call, [&]<class T, int D, bool kDropout>() {
    if constexpr (std::is_same_v<T, BFloat16> && !kDropout) {
      if (knob("BCFG") == 1) return launch_backward<T, kDropout, Shared<D, 8192 / D, 3, false>>(call);
      if constexpr (D == 64) {
        if (knob("BCFG") == 2) return launch_backward<T, kDropout, Shared<D, 64, 4, true>>(call);
      }
    }
    launch_backward<T, kDropout, Shared<D, 8192 / D, 2, true>>(call);
  });
}

}  // namespace ft::detail
