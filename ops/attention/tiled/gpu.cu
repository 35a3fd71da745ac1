// Flash attention on the GPU at f32's precision, for every dtype, layout and option. A block owns one tile of
// rows, 16 to a warp, and streams the other side's tiles through shared memory. Backward is two passes, one
// that owns queries (dQ) and one that owns keys (dK and dV), so it repeats bit for bit.
#include "flashtape/ops/attention/rules/rules.cuh"
#include "flashtape/ops/attention/tensor_core/schedule.cuh"
#include "flashtape/ops/attention/tiled/split_tf32.cuh"
#include "flashtape/ops/attention/tiled/tiled.h"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::split;
using ampere::await_copies;

// Head sizes are padded to D = 64, 128 or 256. At 256 two warps share their rows, and have half of a head
// each.
template <int D>
struct Tiling {
  static constexpr int kColumns = D == 256 ? 128 : D;
  static constexpr int kOwn = D == 256 ? 32 : 64;
  static constexpr int kStep = kOwn / 2;

  __device__ static int warp_row() { return threadIdx.x / 32 * 16 % kOwn; }
  __device__ static int warp_column() { return threadIdx.x / 32 * 16 / kOwn * kColumns; }
};

// At most 99 KiB, which is what Ada gives a block.
template <int D, int kOwned>
struct Shared {
  Tile<Tiling<D>::kOwn, D> own[kOwned];
  Tile<Tiling<D>::kStep, D> streamed[2];
};

template <int D>
__global__ void __launch_bounds__(kThreads, 2)
    tiled_forward_kernel(const __grid_constant__ FusedCall call, Schedule schedule, float scale) {
  using G = Tiling<D>;
  auto& shared = shared_memory<Shared<D, 1>>();
  auto &k = shared.streamed[0], &v = shared.streamed[1];
  const Schedule::Work work = schedule[blockIdx.x];
  const int b = work.sequence, head = work.head;
  const Sequence sequence = call.sequence(b);
  const BandedMatrix& scores = sequence.scores;
  const int block_query = (schedule.tiles() - 1 - work.rank) * G::kOwn, query = block_query + G::warp_row();
  if (block_query >= scores.rows) return;
  shared.own[0].load(call, call.q, b, sequence.first_query + block_query, head, scores.rows - block_query);

  Sums<G::kColumns> o{};
  OnlineSoftmax<16, 1, /*kExact=*/true> softmax;
  softmax.start_from_sink(call.rules.sink(head));
  float factors[2];
  const Range keys = scores.columns_of(block_query, G::kOwn);
  const CellRun* line = call.rules.by_query.last_run(b, head / call.group(), block_query);
  for (TileWalk<G::kStep> tile(keys, line); !tile.done(); tile.advance()) {
    const int key = tile.position;
    __syncthreads();
    k.load(call, call.k, b, sequence.first_key + key, head / call.group(), keys.end - key);
    v.load(call, call.v, b, sequence.first_key + key, head / call.group(), keys.end - key);
    await_copies();
    auto s = dot_rows<false>(shared.own[0], G::warp_row(), k, call.k.size);
    FragmentRules<false, 16, G::kStep> rules{
        s, call.rules.of(b, head, sequence.diagonal), scores, query, key, scale};
    rules.template cap<true>();
    rules.add_biases();
    rules.finish(tile.bits());
    if (softmax.follow_maximum(s, rules.scale, factors)) o.scale_rows(factors);
    softmax.add(softmax.exponentiate(s, rules.scale));
    if (call.dropout.threshold > 0)
      for_dropped<false>(s, DropoutMask(call.dropout, b, head), query, key, [](float& p) { p = 0; });
    o.add_product(s, v, G::warp_column(), call.v.size);
  }
  await_copies();

  const int rows = scores.rows - query;
  softmax.finish(call, call.first_statistic(sequence, head) + query, G::warp_column() == 0 ? rows : 0,
                 call.dropout.keep_scale(), factors);
  o.scale_rows(factors);
  o.write(call, call.o, b, sequence.first_query + query, head, rows, G::warp_column());
}

struct alignas(16) Terms {
  float m, inverse_l, delta;  // delta = sum(dO * O)
};

// A warp has one row of m.
__global__ void find_terms(const __grid_constant__ FusedCall call, Terms* terms) {
  const int64_t at = global_thread() / 32;
  if (at >= call.statistics()) return;
  const int64_t row = at % call.query_rows, head = at / call.query_rows % call.heads,
                b = at / call.query_rows / call.heads;
  const auto element = [&](const Strided& x, int d) {
    return read(call.dtype, x.data, b * x.batch + row * x.row + head * x.head + d * x.column);
  };
  float delta = 0;
  for (int d = lane(); d < call.o.size; d += 32) delta += element(call.o, d) * element(call.d_o, d);
  delta = warp_reduce(delta, Plus());
  if (lane() != 0) return;
  const float m = static_cast<const float*>(call.m)[at], l = static_cast<const float*>(call.l)[at];
  terms[at] = l == 0 ? Terms{} : Terms{m, 1 / l, delta};
  if (call.rules.dsinks != nullptr) call.rules.write_sink_gradient(at, int(head), m, l, delta);
}

// Owning queries, a block has Q and dO and streams K and V. Owning keys, the roles swap and the same code
// computes the transposes of S and dP.
template <int D, bool kOwnsKeys>
__global__ void __launch_bounds__(kThreads, 2)
    tiled_backward_kernel(const __grid_constant__ FusedCall call, Schedule schedule, Round round, float scale,
                          const Terms* terms) {
  using G = Tiling<D>;
  auto& shared = shared_memory<Shared<D, 2>>();
  const Schedule::Work work = schedule[blockIdx.x];
  const int b = round.first_sequence + work.sequence, own_head = round.first_head + work.head;
  const Sequence sequence = call.sequence(b);
  const BandedMatrix matrix = kOwnsKeys ? sequence.scores.transposed() : sequence.scores;
  const int block_row = (kOwnsKeys ? work.rank : schedule.tiles() - 1 - work.rank) * G::kOwn;
  const int row = block_row + G::warp_row();
  if (block_row >= matrix.rows) return;
  const auto load = [&](auto& pair, bool keys, int head, int first, int end) {
    const int start = first + (keys ? sequence.first_key : sequence.first_query);
    pair[0].load(call, keys ? call.k : call.q, b, start, head, end - first);
    pair[1].load(call, keys ? call.v : call.d_o, b, start, head, end - first);
  };
  load(shared.own, kOwnsKeys, own_head, block_row, matrix.rows);

  Sums<G::kColumns> own_grad{}, dv{};  // dQ, or dK and dV
  const float keep_scale = call.dropout.keep_scale();
  const Range others = matrix.columns_of(block_row, G::kOwn);
  const int first_head = kOwnsKeys ? own_head * call.group() : own_head;
  for (int head = first_head; head < first_head + (kOwnsKeys ? call.group() : 1); ++head) {
    const CellRun* line =
        (kOwnsKeys ? call.rules.by_key : call.rules.by_query).last_run(b, head / call.group(), block_row);
    const Terms* of_query = terms + call.first_statistic(sequence, head);
    for (TileWalk<G::kStep> tile(others, line); !tile.done(); tile.advance()) {
      const int other = tile.position;
      __syncthreads();
      load(shared.streamed, !kOwnsKeys, kOwnsKeys ? head : head / call.group(), other, others.end);
      await_copies();
      auto p = dot_rows<kOwnsKeys>(shared.own[0], G::warp_row(), shared.streamed[0], call.k.size);
      auto ds = dot_rows<kOwnsKeys>(shared.own[1], G::warp_row(), shared.streamed[1], call.v.size);

      Accumulator<16, G::kStep> slopes{};
      FragmentRules<kOwnsKeys, 16, G::kStep> rules{
          p, call.rules.of(b, head, sequence.diagonal), matrix, row, other, scale};
      rules.template cap<true>([&](int r, int c, float slope) { slopes.at(r, c) = slope; });
      rules.add_biases();
      rules.finish(tile.bits());
      const auto terms_of = [&](int r, int c) {
        return of_query[min(kOwnsKeys ? other + c + lane_column() : row + 8 * r + lane_row(),
                            sequence.scores.rows - 1)];
      };
      p.each([&](float& x, int r, int c) {
        x = math::exp(__fmul_rn(x, rules.scale) - terms_of(r, c).m) * terms_of(r, c).inverse_l;
      });
      if (call.dropout.threshold > 0)
        for_dropped<kOwnsKeys>(p, DropoutMask(call.dropout, b, head), row, other, [](float& x) { x = -x; });
      ds.each([&](float& x, int r, int c) {
        score_gradient(p.at(r, c), x, terms_of(r, c).delta, keep_scale, 1);
      });
      if constexpr (kOwnsKeys) {
        if (G::warp_column() == 0) rules.add_bias_gradient(ds), rules.add_relative_gradient(ds);
        dv.add_product(p, shared.streamed[1], G::warp_column(), call.v.size);
      }
      if (call.rules.softcap != 0) ds.each([&](float& x, int r, int c) { x *= slopes.at(r, c); });
      own_grad.add_product(ds, shared.streamed[0], G::warp_column(), call.k.size);
    }
  }
  await_copies();

  const int first_row = (kOwnsKeys ? sequence.first_key : sequence.first_query) + row;
  own_grad.scale(scale);
  own_grad.write(call, kOwnsKeys ? call.dk : call.dq, b, first_row, own_head, matrix.rows - row,
                 G::warp_column());
  if constexpr (kOwnsKeys) {
    dv.scale(keep_scale);
    dv.write(call, call.dv, b, first_row, own_head, matrix.rows - row, G::warp_column());
  }
}

template <class F>
void dispatch_head_size(int dim, F f) {
  dim <= 64    ? f.template operator()<64>()
  : dim <= 128 ? f.template operator()<128>()
               : f.template operator()<256>();
}

Schedule schedule_for(const FusedCall& call, int batch, int heads, int length, int tile) {
  const int64_t streamed_bytes = int64_t{8} * std::max(call.queries, call.keys) * call.dim;
  return {batch, heads, ceil_div(length, tile), streamed_bytes};
}

}  // namespace

void TiledForward::cuda() const {
  dispatch_head_size(call.dim, [&]<int D>() {
    using G = Tiling<D>;
    const Schedule schedule = schedule_for(call, call.batch, call.heads, call.queries, G::kOwn);
    launch(tiled_forward_kernel<D>, {schedule.size(), kThreads, sizeof(Shared<D, 1>)}, call, schedule,
           float(call.scale));
  });
}

void TiledBackward::cuda() const {
  auto* terms = static_cast<Terms*>(workspace.mutable_raw());
  launch(find_terms, threads_for(32 * call.statistics()), call, terms);
  dispatch_head_size(call.dim, [&]<int D>() {
    using G = Tiling<D>;
    static_assert(sizeof(Shared<D, 2>) <= 99 * 1024);
    const auto pass = [&](auto kernel, const Round& round, int length) {
      const Schedule schedule = schedule_for(call, round.sequences, round.heads, length, G::kOwn);
      launch(kernel, {schedule.size(), kThreads, sizeof(Shared<D, 2>)}, call, schedule, round,
             float(call.scale), terms);
    };
    pass(tiled_backward_kernel<D, false>, {0, call.batch, 0, call.heads}, call.queries);
    for_each_round(call, deterministic(),
                   [&](const Round& round) { pass(tiled_backward_kernel<D, true>, round, call.keys); });
  });
}

}  // namespace ft::detail
