#include "flashtape/core/formula.cuh"
#include "flashtape/core/gpu.cuh"
#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

constexpr int kSide = 64;

// A block reads a square along dimension 1 and writes it along dimension 0, V elements to an access.
template <class Word, int V>
__global__ void __launch_bounds__(256) transpose_kernel(const __grid_constant__ Walk walk) {
  constexpr int kAcross = kSide / V, kDown = 256 / kAcross;
  __shared__ Word square[kSide][kSide + 4 / sizeof(Word)];
  gpu::await_earlier_kernels();
  const unsigned across = ceil_div(walk.sizes[0], kSide), down = ceil_div(walk.sizes[1], kSide);
  const int64_t column = int64_t{blockIdx.x % across} * kSide,
                row = int64_t{blockIdx.x / across % down} * kSide;
  const int columns = int(math::min<int64_t>(kSide, walk.sizes[0] - column));
  const int rows = int(math::min<int64_t>(kSide, walk.sizes[1] - row));
  int64_t at[2];
  walk.locate(blockIdx.x / across / down, at, 2);
  const int x = threadIdx.x % kAcross * V, y = threadIdx.x / kAcross;
  const Word* from =
      static_cast<const Word*>(walk.data[1]) + at[1] + (column + y) * walk.strides[0][1] + row + x;
  Word* to = static_cast<Word*>(walk.data[0]) + at[0] + (row + y) * walk.strides[1][0] + column + x;

  Pack<Word, V> packs[kSide / kDown]{};
  gpu::unrolled<kSide / kDown>([&](int i) {
    if (x < rows && y + i * kDown < columns) packs[i] = load<V>(from + i * kDown * walk.strides[0][1]);
  });
  gpu::unrolled<kSide / kDown * V>(
      [&](int n) { square[y + n / V * kDown][x + n % V] = packs[n / V].at[n % V]; });
  __syncthreads();
  gpu::unrolled<kSide / kDown>([&](int i) {
    gpu::unrolled<V>([&](int j) { packs[i].at[j] = square[x + j][y + i * kDown]; });
    if (x < columns && y + i * kDown < rows) store(to + i * kDown * walk.strides[1][0], packs[i]);
  });
}

template <class Word>
void transpose(const Walk& walk) {
  constexpr int kWide = 16 / sizeof(Word);
  uint64_t bits = walk.sizes[0] | walk.sizes[1];
  for (int k = 0; k < 2; ++k) {
    bits |= reinterpret_cast<uintptr_t>(walk.data[k]) / sizeof(Word);
    for (int d = 0; d < walk.rank; ++d) bits |= d == k ? 0 : walk.strides[d][k];
  }
  gpu::launch_early(bits % kWide == 0 ? transpose_kernel<Word, kWide> : transpose_kernel<Word, 1>,
                    {ceil_div(walk.sizes[0], kSide) * ceil_div(walk.sizes[1], kSide) * walk.count(2), 256},
                    walk);
}

}  // namespace

void BlockedCopy::cuda() const {
  const size_t size = size_of(plan.walk.dtypes[0]);
  (size == 4 ? transpose<uint32_t> : size == 2 ? transpose<uint16_t> : transpose<uint8_t>)(plan.walk);
}

void PlannedLoops::cuda() const {
  const void* arguments[]{&plan, loops.formula};
  const int64_t blocks = ceil_div(plan.slots, gpu::kMapThreads >> plan.group_bits) * plan.parts;
  gpu::launch_with_arguments(real == DType::i32 ? loops.gpu.integers : loops.gpu.floats,
                             {blocks, gpu::kMapThreads}, arguments, loops.starts_early);
}

template GpuKernels Map<Identity, 1>::cuda();
template GpuKernels Map<Identity, 1, Add>::cuda();
template GpuKernels Map<Sum, 2>::cuda();

}  // namespace ft::detail
