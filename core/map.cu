#include "flashtape/core/formula.cuh"
#include "flashtape/core/gpu.cuh"
#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

constexpr int kSide = 64;

// A block reads a square along dimension 1 and writes it along dimension 0, 16 bytes to an access.
template <class Word>
__global__ void __launch_bounds__(256) wide_transpose_kernel(const __grid_constant__ Walk walk) {
  constexpr int V = 16 / sizeof(Word), kAcross = kSide / V, kDown = 256 / kAcross;
  __shared__ Word square[kSide][kSide + 4 / sizeof(Word)];
  gpu::await_earlier_kernels();
  const unsigned across = ceil_div(walk.sizes[0], kSide), down = ceil_div(walk.sizes[1], kSide);
  const int x = threadIdx.x % kAcross * V, y = threadIdx.x / kAcross;
  const int64_t column = blockIdx.x % across * kSide, row = blockIdx.x / across % down * kSide;
  const int columns = int(walk.sizes[0] - column), rows = int(walk.sizes[1] - row);
  int64_t at[2];
  walk.locate(blockIdx.x / across / down, at, 2);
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

// One side of a tile. It runs through the dimensions [first, last) as if they were one, so that short
// dimensions still fill a tile.
struct Side {
  static constexpr int kMostLength = 512;
  int first, last, count;
  Divisor length, tiles;
};

// For any sizes and alignment. A block reads a tile along side b, and writes it along side a.
template <class Word>
__global__ void __launch_bounds__(256) transpose_kernel(const __grid_constant__ Plan p, Side a, Side b) {
  constexpr int kTurns = kSide * kSide / 256;
  __shared__ Word tile[kSide * kSide + Side::kMostLength];
  __shared__ int offsets[2][2][Side::kMostLength];  // by side, operand and place
  uint32_t tile_a = blockIdx.x, tile_b = a.tiles.divide(tile_a);
  int at[2];
  gpu::locate(p, b.tiles.divide(tile_b), at, b.last, p.walk.rank);
  const auto lay_out = [&](const Side& side, int first, int(&of_operand)[2][Side::kMostLength]) {
    const int length = min(int(side.length.value), side.count - first);
    for (int i = threadIdx.x, place[2]; i < length; i += 256) {
      gpu::locate(p, first + i, place, side.first, side.last);
      of_operand[0][i] = place[0], of_operand[1][i] = place[1];
    }
    return uint32_t(length);
  };
  const uint32_t columns = lay_out(a, tile_a * a.length.value, offsets[0]),
                 rows = lay_out(b, tile_b * b.length.value, offsets[1]);
  __syncthreads();
  gpu::await_earlier_kernels();
  const uint32_t pitch = b.length.value | 1;
  const auto each = [&](bool along_b, auto visit) {
    gpu::unrolled<kTurns>([&](int turn) {
      uint32_t fast = turn * 256 + threadIdx.x;
      const uint32_t slow = (along_b ? b : a).length.divide(fast), column = along_b ? slow : fast,
                     row = along_b ? fast : slow;
      if (column < columns && row < rows) visit(turn, column, row);
    });
  };
  const Word* from = static_cast<const Word*>(p.walk.data[1]) + at[1];
  Word *to = static_cast<Word*>(p.walk.data[0]) + at[0], read[kTurns];
  each(true, [&](int turn, int i, int j) { read[turn] = from[offsets[0][1][i] + offsets[1][1][j]]; });
  each(true, [&](int turn, int i, int j) { tile[i * pitch + j] = read[turn]; });
  __syncthreads();
  each(false, [&](int, int i, int j) { to[offsets[0][0][i] + offsets[1][0][j]] = tile[i * pitch + j]; });
}

template <class Word>
void transpose(const Walk& given) {
  Plan p{given};
  Walk& walk = p.walk;
  const int crossing = walk.crossing_dimension(1);
  uint64_t bits = walk.sizes[0] | walk.sizes[crossing];
  for (int k = 0; k < 2; ++k) {
    bits |= reinterpret_cast<uintptr_t>(walk.data[k]) / sizeof(Word);
    for (int d = 0; d < walk.rank; ++d) bits |= d == k * crossing ? 0 : walk.strides[d][k];
  }
  if (bits * sizeof(Word) % 16 == 0 && std::min(walk.sizes[0], walk.sizes[crossing]) >= kSide / 2) {
    walk.swap_dimensions(1, crossing);
    const int64_t blocks = ceil_div(walk.sizes[0], kSide) * ceil_div(walk.sizes[1], kSide) * walk.count(2);
    return gpu::launch_early(wide_transpose_kernel<Word>, {blocks, 256}, walk);
  }

  // Side a takes the target's innermost dimensions, and side b the source's innermost of the rest.
  Side a{0, 0, 1, {}, {}};
  while (a.last < crossing && a.count < 4 * kSide) a.count *= int(walk.sizes[a.last++]);
  Side b{a.last, a.last, 1, {}, {}};
  while (b.last < walk.rank && b.count < Side::kMostLength) {
    const auto spacing = [&](int d) { return uint64_t(walk.strides[d][1] - 1); };
    for (int d = b.last + 1; d < walk.rank; ++d)
      walk.swap_dimensions(b.last, spacing(d) < spacing(b.last) ? d : b.last);
    b.count *= int(walk.sizes[b.last++]);
  }
  const auto cut = [](Side& side, int other) {
    const int room = kSide * kSide / other,
              most = room < 32 ? room : std::min(Side::kMostLength, room / 32 * 32);
    side.length = Divisor(std::min(side.count, most)), side.tiles = Divisor(ceil_div(side.count, most));
  };
  cut(a, std::min(b.count, kSide)), cut(b, int(a.length.value));
  for (int d = 0; d < walk.rank; ++d) p.divisors[d] = Divisor(walk.sizes[d]);
  gpu::launch_early(transpose_kernel<Word>, {walk.count(b.last) * a.tiles.value * b.tiles.value, 256}, p, a,
                    b);
}

}  // namespace

void Transposition::cuda() const {
  const size_t size = size_of(walk.dtypes[0]);
  (size == 4 ? transpose<uint32_t> : size == 2 ? transpose<uint16_t> : transpose<uint8_t>)(walk);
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
