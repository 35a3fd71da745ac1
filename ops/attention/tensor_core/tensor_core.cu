// The passes before and after a tensor-core backward kernel. In both, a block has one tile of queries.
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"

namespace ft::detail::gpu {
namespace {

constexpr int kThreads = 256;

struct QueryTile {
  __device__ QueryTile(const FusedCall& call, const PaddedRows& layout, unsigned block) {
    const unsigned tiles = ceil_div(call.queries, layout.tile());
    const int query = block / call.heads % tiles * layout.tile();
    const Sequence sequence = call.sequence(block / call.heads / tiles);
    b = sequence.index;
    head = block % call.heads;
    position = sequence.first_query + query;
    rows = sequence.scores.rows - query;
    statistic = call.first_statistic(sequence, head) + query;
    padded_row = layout.first_row(call, sequence, head) + query;
  }

  int b, head, position, rows;
  int64_t statistic, padded_row;
};

// Fills in the RowTerms. A thread has 8 elements of a row at a time.
template <class T, int D>
__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ FusedCall call, BackwardWorkspace workspace) {
  using Terms = RowTerms<32>;
  constexpr int kLanes = D / 8;
  const QueryTile tile(call, workspace.layout, blockIdx.x);
  if (tile.rows <= 0) return;
  const int size = workspace.layout.tile();
  float* terms = workspace.terms + tile.padded_row * Terms::kCount;
  const int column = threadIdx.x % kLanes * 8;
#pragma unroll 4
  for (int i = threadIdx.x / kLanes; i < size; i += kThreads / kLanes) {
    float delta = 0;
    if (i < tile.rows && column < call.o.size) {
      const auto o = load<8>(call.o.at<T>(tile.b, tile.position + i, tile.head) + column);
      const auto d_o = load<8>(call.d_o.at<T>(tile.b, tile.position + i, tile.head) + column);
      unrolled<8>([&](int d) { delta += widen(o.at[d]) * widen(d_o.at[d]); });
    }
    delta = warp_reduce<kLanes>(delta, Plus());
    if (column == 0) terms[Terms::kDelta * size + i] = delta;
  }
  for (int i = 4 * threadIdx.x; workspace.zeroed && i < size * D; i += 4 * kThreads) {
    store(workspace.dq_at<D>(tile.padded_row, 0) + i, Pack<float, 4>{});
  }

  const int i = threadIdx.x;
  if (call.rules.dsinks != nullptr) __syncthreads();
  if (i >= size) return;
  const float l = i < tile.rows ? static_cast<const float*>(call.l)[tile.statistic + i] : 0;
  const float m = l == 0 ? 0 : static_cast<const float*>(call.m)[tile.statistic + i];
  const float shift = fabsf(m) > kHugeScore ? m : 0;
  terms[Terms::kShift * size + i] = shift;
  terms[Terms::kOffset * size + i] = l == 0 ? 0 : (shift - m) * kLog2E - log2f(l);
  if (call.rules.dsinks != nullptr && i < tile.rows)
    call.rules.write_sink_gradient(tile.statistic + i, tile.head, m, l, terms[Terms::kDelta * size + i]);
  if (i % 32 == 0) workspace.turns[(tile.padded_row + i) / 32] = 0;
}

// A warp reads 16 rows back as an accumulator. The last tiles go first: they are still in L2.
template <class T, int D>
__global__ void __launch_bounds__(kThreads)
    round_dq(const __grid_constant__ FusedCall call, BackwardWorkspace workspace, float scale) {
  const QueryTile tile(call, workspace.layout, gridDim.x - 1 - blockIdx.x);
  const int row = threadIdx.x / 32 * 16;
  if (row >= tile.rows) return;
  const bool is_written = workspace.zeroed || workspace.turns[tile.padded_row / 32] > 0;
  Accumulator<16, D> dq;
  unrolled<D / 8>([&](int n) {
    const auto sums = load<4>(workspace.dq_at<D>(tile.padded_row + row, 8 * n) + 4 * lane());
    unrolled<4>([&](int i) { dq.block[0][n][i] = is_written ? sums.at[i] * scale : 0; });
  });
  dq.template rounded<T>().write(call.dq.at<T>(tile.b, tile.position + row, tile.head), call.dq.row,
                                 tile.rows - row, call.dq.size);
}

}  // namespace

void with_backward_workspace(const FusedCall& call, const BackwardMemory& memory, int tile, bool zero_dq,
                             const std::function<void(const BackwardWorkspace&)>& kernel) {
  const auto& [padded_dim, layout, terms, dq, turns] = memory;
  require(layout.tile() == tile && terms.dim(1) == RowTerms<32>::kCount,
          "attention: the workspace does not fit the kernel");
  const BackwardWorkspace workspace{layout,
                                    terms.mutable_data<float>(),
                                    dq.mutable_data<float>(),
                                    turns.mutable_data<int>(),
                                    deterministic(),
                                    zero_dq};
  const int64_t tiles = int64_t{call.batch} * call.heads * ceil_div(call.queries, tile);
  Problem padded = call;
  padded.dim = padded_dim;
  dispatch_kernel<32, 64, 128, 256>(padded, [&]<class T, int D>() {
    launch(prepare<T, D>, {tiles, kThreads}, call, workspace);
    kernel(workspace);
    if (dq.numel() > 0)
      launch(round_dq<T, D>, {tiles, 2 * unsigned(tile)}, call, workspace, float(call.scale));
  });
}

}  // namespace ft::detail::gpu
