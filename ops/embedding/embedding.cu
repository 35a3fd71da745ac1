// The gradient adds atomically, unless it must repeat bit for bit. Then a block owns one row of the table,
// and scans the ids between that row's first and last use, which is slow for an id that is used often.
#include "flashtape/core/each.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/embedding/kernels.h"

namespace ft::detail {
namespace {

constexpr int kWarps = 8, kColumns = 2;

// A warp takes 32 of dy's rows, and kColumns of their columns for each lane. Additions to one address wait
// for one another, so it reads the rows that have the same id one after another, and adds their sum once.
template <class T>
__global__ void __launch_bounds__(256)
    scatter_atomically(const int32_t* ids, int count, int rows, const T* dy, int width, int column_blocks,
                       float* dtable) {
  gpu::await_earlier_kernels();
  const int64_t warp = gpu::global_thread() / 32, first_row = warp / column_blocks * 32;
  const int lane = threadIdx.x % 32, column = int(warp % column_blocks) * 32 * kColumns + lane;
  int own_id = first_row + lane < count ? ids[first_row + lane] : -1;
  if (own_id >= rows) own_id = -1;
  const unsigned alike = __match_any_sync(~0U, own_id);
  int place = __popc(alike & ((1U << lane) - 1));  // of this lane's row, in the order of the ids
  gpu::unrolled<32>([&](int other) { place += __shfl_sync(~0U, own_id, other) < own_id; });
  __shared__ int2 sorted[kWarps][32];  // ids and rows
  int2* order = sorted[threadIdx.x / 32];
  order[place] = {own_id, lane};
  __syncwarp();

  T values[32][kColumns];
  gpu::unrolled<32>([&](int i) {
    const T* from = dy + (first_row + order[i].y) * width + column;
    gpu::unrolled<kColumns>(
        [&](int j) { values[i][j] = order[i].x >= 0 && column + 32 * j < width ? from[32 * j] : T{}; });
  });
  float totals[kColumns] = {};
  gpu::unrolled<32>([&](int i) {
    gpu::unrolled<kColumns>([&](int j) { totals[j] += widen(values[i][j]); });
    const int id = order[i].x;
    if (id < 0 || (i < 31 && order[i + 1].x == id)) return;
    gpu::unrolled<kColumns>([&](int j) {
      if (column + 32 * j < width) atomicAdd(dtable + int64_t{id} * width + column + 32 * j, totals[j]);
      totals[j] = 0;
    });
  });
}

// spans[id] = (count - its first position, its last position + 1). Both start at 0 and only grow.
__global__ void find_spans(const int32_t* ids, int count, int rows, int2* spans) {
  const int i = int(gpu::global_thread());
  if (i >= count || unsigned(ids[i]) >= unsigned(rows)) return;
  atomicMax(&spans[ids[i]].x, count - i);
  atomicMax(&spans[ids[i]].y, i + 1);
}

// A block has 32 V columns of one row. Its warps take turns at 32 ids.
template <class T, int V>
__global__ void scatter_kernel(const int32_t* ids, int count, const int2* spans, const T* dy, int width,
                               int column_blocks, float* dtable) {
  const int id = blockIdx.x / column_blocks;
  const int end = spans[id].y;
  if (end == 0) return;
  const int first_column = blockIdx.x % column_blocks * 32 * V;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int column = first_column + lane * V;
  float totals[V] = {};
  for (int base = count - spans[id].x + warp * 32; base < end; base += kWarps * 32) {
    unsigned uses = __ballot_sync(~0U, base + lane < end && ids[base + lane] == id);
    for (; uses != 0 && column < width; uses &= uses - 1) {
      const auto pack = load<V>(dy + int64_t{base + __ffs(uses) - 1} * width + column);
      for (int i = 0; i < V; ++i) totals[i] += widen(pack.at[i]);
    }
  }

  __shared__ float of_warp[kWarps][32 * V];
  for (int i = 0; i < V; ++i) of_warp[warp][lane * V + i] = totals[i];
  __syncthreads();
  if (threadIdx.x >= 32 * V || first_column + threadIdx.x >= width) return;
  float total = 0;
  for (int w = 0; w < kWarps; ++w) total += of_warp[w][threadIdx.x];
  dtable[int64_t{id} * width + first_column + threadIdx.x] += total;
}

}  // namespace

void ScatterRows::cuda() const {
  const int count = int(dy.dim(0));
  const int width = int(dy.dim(1));
  const int rows = int(dtable.dim(0));
  if (!deterministic()) {
    return gpu::dispatch_packed(dy.dtype(), false, [&]<class T, int V>() {
      const int column_blocks = ceil_div(width, 32 * kColumns);
      gpu::launch_early(
          scatter_atomically<T>, gpu::threads_for(int64_t{ceil_div(count, 32)} * column_blocks * 32),
          ids.data<int32_t>(), count, rows, dy.data<T>(), width, column_blocks, dtable.mutable_data<float>());
    });
  }
  auto* span = static_cast<int2*>(spans.mutable_raw());
  gpu::launch(find_spans, gpu::threads_for(count), ids.data<int32_t>(), count, rows, span);
  gpu::dispatch_packed(dy.dtype(), width % 8 == 0, [&]<class T, int V>() {
    const int column_blocks = ceil_div(width, 32 * V);
    gpu::launch(scatter_kernel<T, V>, {int64_t{rows} * column_blocks, kWarps * 32}, ids.data<int32_t>(),
                count, span, dy.data<T>(), width, column_blocks, dtable.mutable_data<float>());
  });
}

template void Rows<ClearRows<float>>::cuda() const;
template void Each<MarkRows>::cuda() const;

}  // namespace ft::detail
