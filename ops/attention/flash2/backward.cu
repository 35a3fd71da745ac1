// FlashAttention-2 backward. A block owns 128 keys, with their dK and dV in registers, and streams Q and dO
// past them. It computes S^T and dP^T, keys down and queries across, so that P^T and dS^T feed dV and dK
// straight from the registers. Only dS passes through shared memory, for dQ, which sums over all the warps.
#include "flashtape/ops/attention/tensor_core/scores.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::ampere;

constexpr int kStep = 32;  // queries scored at a time, in the registers that dK and dV leave

// Up to a head size of 128, this is under 99 KiB, the most that Ada gives a block. At 256 two warps share
// their keys, with half of dK and dV each, and V stays here.
template <class T, int D, bool kGeneral>
struct Shared {
  static constexpr int kParts = D == 256 ? 2 : 1;
  static constexpr int kKeys = 128 / kParts, kQueries = 64 / kParts;
  static constexpr int kWarpKeys = D >= 128 || kGeneral ? 16 : 32;
  static constexpr int kThreads = 128 / kWarpKeys * 32;

  Tile<T, kKeys, D> k;
  union {
    Tile<T, kKeys, D> v;  // with one part, only on its way to the registers
    struct {
      char kept[kParts == 2 ? sizeof(Tile<T, kKeys, D>) : 1];
      Tile<T, kQueries, D> q, d_o;
    } streamed;
  };
  Tile<T, kKeys, kQueries> ds_t;
  RowTerms<kQueries> terms;
};

__device__ void add_four(float* to, const float (&x)[4]) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  atomicAdd(reinterpret_cast<float4*>(to), make_float4(x[0], x[1], x[2], x[3]));
#else
  unrolled<4>([&](int i) { atomicAdd(to + i, x[i]); });
#endif
}

template <class T, int D, bool kGeneral, class S = Shared<T, D, kGeneral>>
__global__ void __launch_bounds__(S::kThreads, 256 / S::kThreads)
    flash2_backward_kernel(const __grid_constant__ FusedCall call,
                           const __grid_constant__ BackwardWorkspace workspace, Schedule schedule,
                           float scale) {
  constexpr int kBlock = S::kThreads, kKeys = S::kKeys, kQueries = S::kQueries, kWarpKeys = S::kWarpKeys;
  auto& shared = shared_memory<S>();
  auto& q = shared.streamed.q;
  auto& d_o = shared.streamed.d_o;
  const Schedule::Work work = schedule[blockIdx.x];
  const int b = work.sequence;
  const Sequence sequence = call.sequence(b);
  const BandedMatrix scores_t = sequence.scores.transposed();
  const int block_key = work.rank * kKeys;
  if (block_key >= scores_t.rows) return;
  const int warp = threadIdx.x / 32;
  const int warp_row = warp * kWarpKeys % kKeys, warp_column = warp * kWarpKeys / kKeys * 128;
  const int key = block_key + warp_row;

  const auto key_rows = [&](const Strided& x, int first) {
    return x.at<T>(b, sequence.first_key + first, work.head);
  };
  shared.k.template load<kBlock>(key_rows(call.k, block_key), call.k.row, scores_t.rows - block_key,
                                 call.dim);
  shared.v.template load<kBlock>(key_rows(call.v, block_key), call.v.row, scores_t.rows - block_key,
                                 call.dim);
  await_copies();
  const auto v = [&] {
    if constexpr (S::kParts == 1) {
      Operand<kWarpKeys, D> held;
      unrolled<kWarpKeys / 16>([&](int m) {
        unrolled<D / 16>([&](int d) { shared.v.view(warp_row).left(m, d, held.block[m][d]); });
      });
      return held;
    } else {
      return shared.v.view(warp_row);
    }
  }();
  __syncthreads();

  const auto load_queries = [&](int head, int query) {
    const int rows = scores_t.columns - query;
    q.template load<kBlock>(call.q.at<T>(b, sequence.first_query + query, head), call.q.row, rows, call.dim);
    d_o.template load<kBlock>(call.d_o.at<T>(b, sequence.first_query + query, head), call.d_o.row, rows,
                              call.dim);
    if (threadIdx.x < sizeof(shared.terms) / 16) {
      const auto* from =
          workspace.terms_at<kQueries>(workspace.layout.first_row(call, sequence, head) + query);
      copy_16_bytes(reinterpret_cast<float4*>(&shared.terms) + threadIdx.x,
                    reinterpret_cast<const float4*>(from) + threadIdx.x, true);
    }
  };

  Accumulator<kWarpKeys, D / S::kParts> dk{}, dv{};
  const float keep_scale = call.dropout.keep_scale();
  QueryTiles<kQueries, kGeneral> tile(call, workspace.mask, sequence, work.head, block_key, kKeys);
  if (!tile.done()) load_queries(tile.head, tile.query);
  while (!tile.done()) {
    const int head = tile.head, query = tile.query;
    await_copies();
    const bool huge = __any_sync(~0U, shared.terms.lane_shifts() != 0);
#pragma unroll 1
    for (int i = 0; i < kQueries; i += kStep) {
      Accumulator<kWarpKeys, kStep> p_t{}, ds_t{};
      multiply<T, D>(p_t, shared.k.view(warp_row), q.view(i).t());
      multiply<T, D>(ds_t, v, d_o.view(i).t());
      const auto exponentiate = [&](float tile_scale) {
        if (huge) shared.terms.shift(p_t, i, tile_scale);
        shared.terms.exponentiate(p_t, i, huge ? 1 : tile_scale);
      };
      if constexpr (kGeneral) {
        Accumulator<kWarpKeys, kStep> slopes{};
        FragmentRules<true, kWarpKeys, kStep> rules{
            p_t, call.rules.of(b, head, sequence.diagonal), scores_t, key, query + i, scale};
        rules.cap([&](int r, int c, float slope) { slopes.at(r, c) = slope; });
        rules.add_bias();
        rules.finish(tile.mixed());
        exponentiate(rules.scale);
        if (call.dropout.threshold > 0)
          for_dropped<true>(p_t, DropoutMask(call.dropout, b, head), key, query + i,
                            [](float& p) { p = -p; });
        shared.terms.template score_gradients<true>(p_t, ds_t, i, keep_scale);
        if (warp_column == 0) rules.add_bias_gradient(ds_t);
        if (call.rules.softcap != 0) ds_t.each([&](float& x, int r, int c) { x *= slopes.at(r, c); });
      } else {
        if (!scores_t.keeps_all(key, kWarpKeys, query + i, kStep)) mask(p_t, scores_t, key, query + i);
        exponentiate(scale);
        shared.terms.template score_gradients<false>(p_t, ds_t, i, 1);
      }
      const auto ds_rounded = ds_t.template rounded<T>();
      if (warp_column == 0) shared.ds_t.put(ds_rounded, warp_row, i);
      multiply<T, kStep>(dv, p_t.template rounded<T>(), d_o.view(i, warp_column));
      multiply<T, kStep>(dk, ds_rounded, q.view(i, warp_column));
    }
    const int64_t first_row = workspace.layout.first_row(call, sequence, head) + query;
    if (workspace.in_order && threadIdx.x == 0) {
      workspace.await_turn(first_row, turn_of<kQueries, kKeys>(sequence, query, block_key));
    }
    __syncthreads();

    // The next Q and dO arrive while dQ is computed, 32 rows to a warp.
    if (tile.advance(); !tile.done()) load_queries(tile.head, tile.query);
    constexpr int kWarpColumns = D / (kBlock / kQueries);
    const int row = warp * 32 % kQueries, column = warp * 32 / kQueries * kWarpColumns;
    Accumulator<32, kWarpColumns> dq{};
    multiply<T, kKeys>(dq, shared.ds_t.view(0, row).t(), shared.k.view(0, column));
    unrolled<2>([&](int m) {
      float* to = workspace.dq_at<D>(first_row + row + 16 * m, column) + 4 * lane();
      unrolled<kWarpColumns / 8>([&](int n) { add_four(to + 128 * n, dq.block[m][n]); });
    });
    if (workspace.in_order) {
      __syncthreads();
      if (threadIdx.x == 0) workspace.end_turn(first_row);
    }
  }

  dk.scale(scale);
  dv.scale(keep_scale);
  dk.template rounded<T>().write(key_rows(call.dk, key) + warp_column, call.dk.row, scores_t.rows - key,
                                 call.dim - warp_column);
  dv.template rounded<T>().write(key_rows(call.dv, key) + warp_column, call.dv.row, scores_t.rows - key,
                                 call.dim - warp_column);
}

}  // namespace

void Flash2Backward::cuda() const {
  const int64_t streamed_bytes = int64_t{8} * call.queries * call.dim * call.group();  // Q, dO and dQ
  dispatch_flash2(call, [&]<class T, int D, bool kGeneral>() {
    using S = Shared<T, D, kGeneral>;
    static_assert(sizeof(S) <= (D == 256 ? 128 : 99) * 1024);
    const Schedule schedule(call.batch, call.kv_heads, ceil_div(call.keys, S::kKeys), streamed_bytes);
    with_backward_workspace(
        call, memory, S::kQueries, S::kKeys, /*zero_dq=*/true, [&](const BackwardWorkspace& workspace) {
          launch(flash2_backward_kernel<T, D, kGeneral>, {schedule.size(), S::kThreads, sizeof(S)}, call,
                 workspace, schedule, float(call.scale));
        });
  });
}

}  // namespace ft::detail
