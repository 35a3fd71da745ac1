// FlashAttention-2 backward. A block owns 128 keys, with their dK and dV in registers, and streams Q and dO
// past them. It computes S^T and dP^T, keys down and queries across, so that each warp has the P^T and dS^T
// of its own keys. dS passes through shared memory for dQ, which sums over all the warps.
#include "flashtape/ops/attention/tensor_core/scores.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::ampere;

struct Nothing {};

// Ada gives a block at most 99 KiB. This fits twice at a head size of 64, and once at 128 or 256. At 256 two
// warps share their keys, with half of dK and dV each. Their registers then hold only a quarter of V, and the
// rest stays here.
template <class T, int D, bool kGeneral>
struct Shared {
  static constexpr int kParts = D == 256 ? 2 : 1;
  static constexpr int kKeys = 128 / kParts, kQueries = 64 / kParts;
  static constexpr int kWarpKeys = D >= 128 || kGeneral ? 16 : 32;
  static constexpr int kThreads = 128 / kWarpKeys * 32;
  static constexpr int kStep =
      D == 128 && !kGeneral ? 64 : 32;  // queries scored at a time, as registers allow
  static constexpr bool kSharesP = D == 128;
  static constexpr int kHeld = kParts == 2 ? D / 4 : D;  // columns of V

  Tile<T, kKeys, D> k;
  union {
    Tile<T, kKeys, kHeld> v[D / kHeld];  // The last is only on its way to the registers.
    struct {
      std::conditional_t<kParts == 2, Tile<T, kKeys, kHeld>[3], Nothing> kept;
      Tile<T, kQueries, D> q, d_o;
    } streamed;
  };
  Tile<T, kKeys, kQueries> ds_t;
  std::conditional_t<kSharesP, Tile<T, kKeys, kQueries>, Nothing> p_t;
  RowTerms<kQueries> terms;
};

// Adds a block of an accumulator to the workspace.
__device__ inline void add_four(float* to, const float (&x)[4]) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  atomicAdd(reinterpret_cast<float4*>(to), make_float4(x[0], x[1], x[2], x[3]));
#else
  unrolled<4>([&](int i) { atomicAdd(to + i, x[i]); });
#endif
}

// Where a warp stores a gradient of the block's keys, and what it multiplies that by.
template <class T>
struct KeyOutput {
  T* first_key;
  int64_t stride;
  int rows, columns;
  float factor;

  template <int M, int N>
  __device__ void write(Accumulator<M, N>& sums, int row, int column) const {
    sums.scale(factor);
    sums.template rounded<T>().write(first_key + row * stride + column, stride, rows - row, columns - column);
  }
};

// dV += P^T dO and dK += dS^T Q for a warp's own keys, with P^T and dS^T straight from its registers.
template <class T, int D, class S>
struct OwnGradients {
  using Scores = Operand<S::kWarpKeys, S::kStep>;
  S& shared;
  int row, column;
  Accumulator<S::kWarpKeys, D / S::kParts> dk{}, dv{};

  __device__ void add_step(const Scores& p_t, const Scores& ds_t, int query) {
    multiply<T, S::kStep>(dv, p_t, shared.streamed.d_o.view(query, column));
    multiply<T, S::kStep>(dk, ds_t, shared.streamed.q.view(query, column));
  }
  __device__ void finish_tile() {}
  __device__ void write(const KeyOutput<T>& to_dk, const KeyOutput<T>& to_dv) {
    to_dk.write(dk, row, column);
    to_dv.write(dv, row, column);
  }
};

// The same where a warp has only 16 keys, for which it would read all of Q and dO again. Instead P^T joins
// dS^T in shared memory, and each warp takes a square of either dK or dV, which halves those reads.
template <class T, int D, class S>
struct SquareGradients {
  using Scores = Operand<S::kWarpKeys, S::kStep>;
  static constexpr int kSide = 64;
  S& shared;
  int row, column;  // of the warp's scores
  Accumulator<kSide, kSide> sums{};

  __device__ static bool has_dk() { return threadIdx.x >= 128; }
  __device__ static int first_row() { return threadIdx.x / 64 % 2 * kSide; }
  __device__ static int first_column() { return threadIdx.x / 32 % 2 * kSide; }

  __device__ void add_step(const Scores& p_t, const Scores&, int query) { shared.p_t.put(p_t, row, query); }
  __device__ void finish_tile() {
    __syncthreads();
    multiply<T, S::kQueries>(sums, (has_dk() ? shared.ds_t : shared.p_t).view(first_row()),
                             (has_dk() ? shared.streamed.q : shared.streamed.d_o).view(0, first_column()));
  }
  __device__ void write(const KeyOutput<T>& to_dk, const KeyOutput<T>& to_dv) {
    (has_dk() ? to_dk : to_dv).write(sums, first_row(), first_column());
  }
};

template <class T, int D, bool kGeneral, class S = Shared<T, D, kGeneral>>
__global__ void __launch_bounds__(S::kThreads, 256 / S::kThreads)
    flash2_backward_kernel(const __grid_constant__ FusedCall call,
                           const __grid_constant__ BackwardWorkspace workspace, Schedule schedule,
                           float scale) {
  constexpr int kBlock = S::kThreads, kKeys = S::kKeys, kQueries = S::kQueries, kWarpKeys = S::kWarpKeys,
                kStep = S::kStep;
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
  constexpr int kHeld = S::kHeld, kLastPart = D / kHeld - 1;
  shared.k.template load<kBlock>(key_rows(call.k, block_key), call.k.row, scores_t.rows - block_key,
                                 call.k.size);
  unrolled<kLastPart + 1>([&](int part) {
    shared.v[part].template load<kBlock>(key_rows(call.v, block_key) + part * kHeld, call.v.row,
                                         scores_t.rows - block_key, call.v.size - part * kHeld);
  });
  await_copies();
  Operand<kWarpKeys, kHeld> v;
  unrolled<kWarpKeys / 16>([&](int m) {
    unrolled<kHeld / 16>([&](int d) { shared.v[kLastPart].view(warp_row).left(m, d, v.block[m][d]); });
  });
  __syncthreads();

  const auto load_queries = [&](int head, int query) {
    const int rows = scores_t.columns - query;
    q.template load<kBlock>(call.q.at<T>(b, sequence.first_query + query, head), call.q.row, rows,
                            call.q.size);
    end_copy_group();
    d_o.template load<kBlock>(call.d_o.at<T>(b, sequence.first_query + query, head), call.d_o.row, rows,
                              call.d_o.size);
    if (threadIdx.x < sizeof(shared.terms) / 16) {
      const auto* from =
          workspace.terms_at<kQueries>(workspace.layout.first_row(call, sequence, head) + query);
      copy_16_bytes(reinterpret_cast<float4*>(&shared.terms) + threadIdx.x,
                    reinterpret_cast<const float4*>(from) + threadIdx.x, true);
    }
  };

  std::conditional_t<S::kSharesP, SquareGradients<T, D, S>, OwnGradients<T, D, S>> gradients{shared, warp_row,
                                                                                             warp_column};
  const float keep_scale = call.dropout.keep_scale();
  QueryTiles<kQueries, kGeneral> tile(call, sequence, call.rules.by_key.last_run(b, work.head, block_key),
                                      work.head, block_key, kKeys);
  if (!tile.done()) load_queries(tile.head, tile.query());
  while (!tile.done()) {
    const int head = tile.head, query = tile.query();
    await_earlier_copy_groups();  // Q, while dO is still on its way
#pragma unroll 1
    for (int i = 0; i < kQueries; i += kStep) {
      Accumulator<kWarpKeys, kStep> p_t{}, ds_t{};
      multiply<T, D>(p_t, shared.k.view(warp_row), q.view(i).t());
      if (i == 0) await_copies();
      const bool huge = __any_sync(~0U, shared.terms.lane_shifts() != 0);
#pragma unroll
      for (int part = 0; part < kLastPart; ++part)
        multiply<T, kHeld>(ds_t, shared.v[part].view(warp_row), d_o.view(i, part * kHeld).t());
      multiply<T, kHeld>(ds_t, v, d_o.view(i, kLastPart * kHeld).t());
      const auto exponentiate = [&](float tile_scale) {
        if (huge) shared.terms.shift(p_t, i, tile_scale);
        shared.terms.exponentiate(p_t, i, huge ? 1 : tile_scale);
      };
      if constexpr (kGeneral) {
        Accumulator<kWarpKeys, kStep> slopes{};
        FragmentRules<true, kWarpKeys, kStep> rules{
            p_t, call.rules.of(b, head, sequence.diagonal), scores_t, key, query + i, scale};
        rules.cap([&](int r, int c, float slope) { slopes.at(r, c) = slope; });
        rules.add_biases();
        rules.finish(tile.bits());
        exponentiate(rules.scale);
        if (call.dropout.threshold > 0)
          for_dropped<true>(p_t, DropoutMask(call.dropout, b, head), key, query + i,
                            [](float& p) { p = -p; });
        shared.terms.template score_gradients<true>(p_t, ds_t, i, keep_scale);
        if (warp_column == 0) rules.add_bias_gradient(ds_t), rules.add_relative_gradient(ds_t);
        if (call.rules.softcap != 0) ds_t.each([&](float& x, int r, int c) { x *= slopes.at(r, c); });
      } else {
        mask(p_t, scores_t, key, query + i, !scores_t.keeps_all(key, kWarpKeys, query + i, kStep));
        exponentiate(scale);
        shared.terms.template score_gradients<false>(p_t, ds_t, i, 1);
      }
      const auto ds_rounded = ds_t.template rounded<T>();
      if (warp_column == 0) shared.ds_t.put(ds_rounded, warp_row, i);
      gradients.add_step(p_t.template rounded<T>(), ds_rounded, i);
    }
    gradients.finish_tile();
    const int64_t first_row = workspace.layout.first_row(call, sequence, head) + query;
    if (workspace.in_order && threadIdx.x == 0) {
      workspace.await_turn(first_row,
                           turn_of<kQueries, kKeys, kGeneral>(call, sequence, work.head, query, block_key));
    }
    __syncthreads();

    // The next Q and dO arrive while dQ is computed, 32 rows to a warp.
    if (tile.advance(); !tile.done()) load_queries(tile.head, tile.query());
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

  const auto output = [&](const Strided& x, float factor) {
    return KeyOutput<T>{key_rows(x, block_key), x.row, scores_t.rows - block_key, x.size, factor};
  };
  gradients.write(output(call.dk, scale), output(call.dv, keep_scale));
}

}  // namespace

void Flash2Backward::cuda() const {
  dispatch_flash2(call, [&]<class T, int D, bool kGeneral>() {
    using S = Shared<T, D, kGeneral>;
    static_assert(sizeof(S) <= (D >= 128 ? 99 : 49) * 1024);
    const Schedule schedule = schedule_of_keys(call, S::kKeys);
    with_backward_workspace(
        call, memory, S::kQueries, /*zero_dq=*/true, [&](const BackwardWorkspace& workspace) {
          launch(flash2_backward_kernel<T, D, kGeneral>, {schedule.size(), S::kThreads, sizeof(S)}, call,
                 workspace, schedule, float(call.scale));
        });
  });
}

}  // namespace ft::detail
