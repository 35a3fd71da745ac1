// FlashAttention-2 forward. A block owns 128 queries, 32 to a warp, and streams K and V past them. S and P
// live only in registers. One buffer for K and one for V suffice: each is refilled while the other is in use.
#include "flashtape/ops/attention/tensor_core/scores.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::ampere;

constexpr int kThreads = 128;

template <class T, int D>
struct Shared {
  static constexpr int kWarpQueries = D == 256 ? 16 : 32;  // O must fit the registers
  static constexpr int kKeys = 2 * kWarpQueries;
  static constexpr int kQueries = kWarpQueries * kThreads / 32;

  Tile<T, kQueries, D> q;
  Tile<T, kKeys, D> k, v;
};

template <class T, int D, bool kGeneral>
__global__ void __launch_bounds__(kThreads, 2)
    flash2_forward_kernel(const __grid_constant__ FusedCall call, Schedule schedule, float scale) {
  constexpr int kWarpQueries = Shared<T, D>::kWarpQueries, kQueries = Shared<T, D>::kQueries,
                kKeys = Shared<T, D>::kKeys;
  auto& shared = shared_memory<Shared<T, D>>();
  const auto [b, head, rank] = schedule[blockIdx.x];
  const Sequence sequence = call.sequence(b);
  const BandedMatrix& scores = sequence.scores;
  const int block_query = (schedule.tiles() - 1 - rank) * kQueries;
  if (block_query >= scores.rows) return;
  const int warp_row = threadIdx.x / 32 * kWarpQueries;
  const int query = block_query + warp_row;

  const auto load_keys = [&, b = b, kv_head = head / call.group()](auto& tile, const Strided& x, int key) {
    tile.template load<kThreads>(x.at<T>(b, sequence.first_key + key, kv_head), x.row, scores.columns - key,
                                 x.size);
  };
  TileWalk<kKeys> keys(
      scores.columns_of(block_query, kQueries),
      kGeneral ? call.rules.by_query.last_run(b, head / call.group(), block_query) : nullptr);
  if (!keys.done()) {
    shared.q.template load<kThreads>(call.q.at<T>(b, sequence.first_query + block_query, head), call.q.row,
                                     scores.rows - block_query, call.q.size);
    load_keys(shared.k, call.k, keys.position);
  }

  Accumulator<kWarpQueries, D> o{};
  OnlineSoftmax<kWarpQueries> softmax;
  softmax.start_from_sink(call.rules.sink(head));
  float factors[kWarpQueries / 8];
  while (!keys.done()) {
    const int key = keys.position;
    const CellBits* bits = keys.template bits<kGeneral>();
    keys.template advance<kGeneral>();
    await_copies();
    load_keys(shared.v, call.v, key);
    Accumulator<kWarpQueries, kKeys> s{};
    multiply<T, D>(s, shared.q.view(warp_row), shared.k.view().t());

    await_copies();
    if (!keys.done()) load_keys(shared.k, call.k, keys.position);
    float tile_scale = scale;
    if constexpr (kGeneral) {
      FragmentRules<false, kWarpQueries, kKeys> rules{
          s, call.rules.of(b, head, sequence.diagonal), scores, query, key, scale};
      rules.cap();
      rules.add_biases();
      rules.finish(bits);
      tile_scale = rules.scale;
    } else {
      mask(s, scores, query, key, !scores.keeps_all(query, kWarpQueries, key, kKeys));
    }
    if (softmax.follow_maximum(s, tile_scale, factors)) o.scale_rows(factors);
    softmax.add(softmax.exponentiate(s, tile_scale));
    if (kGeneral && call.dropout.threshold > 0)
      for_dropped<false>(s, DropoutMask(call.dropout, b, head), query, key, [](float& p) { p = 0; });
    multiply<T, kKeys>(o, s.template rounded<T>(), shared.v.view());
  }

  const int rows = scores.rows - query;
  softmax.finish(call, call.first_statistic(sequence, head) + query, rows, call.dropout.keep_scale(),
                 factors);
  o.scale_rows(factors);
  o.template rounded<T>().write(call.o.at<T>(b, sequence.first_query + query, head), call.o.row, rows,
                                call.o.size);
}

}  // namespace

void Flash2Forward::cuda() const {
  const int64_t kv_bytes = int64_t{4} * call.keys * call.dim / call.group();
  dispatch_flash2(call, [&]<class T, int D, bool kGeneral>() {
    using S = Shared<T, D>;
    const Schedule schedule(call.batch, call.heads, ceil_div(call.queries, S::kQueries), kv_bytes,
                            call.rules.by_query);
    launch(flash2_forward_kernel<T, D, kGeneral>, {schedule.size(), kThreads, sizeof(S)}, call, schedule,
           float(call.scale));
  });
}

}  // namespace ft::detail
