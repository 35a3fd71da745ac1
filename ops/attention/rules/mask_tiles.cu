#include <bit>

#include "flashtape/ops/attention/rules/mask_tiles.cuh"

namespace ft::detail::gpu {
namespace {

constexpr int kMostCells = 512;

// The sizes are 1 along what the mask lacks.
struct Extent {
  int heads, lines, cells, queries, keys;
};

// A block has one cell. If `wide`, keys are read 8 at a time.
__global__ void summarise(Broadcast mask, MaskTiles tiles, Extent size, bool owns_keys, bool wide,
                          uint8_t always) {
  const int cell = blockIdx.x % size.cells, line = blockIdx.x / size.cells % size.lines;
  const int matrix = blockIdx.x / size.cells / size.lines;
  const Plane plane = mask.of(matrix / size.heads, matrix % size.heads);
  const auto range = [&](bool own, int length) {
    const int shift = own ? tiles.own_shift : tiles.shift;
    const int begin = length == 1 ? 0 : (own ? line : cell) << shift;
    return Range{begin, min(length, begin + (1 << shift))};
  };
  const Range queries = range(!owns_keys, size.queries), keys = range(owns_keys, size.keys);
  const unsigned step = wide ? 8 : 1, across = keys.size() / step;
  bool keeps = false, hides = false;
#pragma unroll 4
  for (unsigned n = threadIdx.x; n < queries.size() * across; n += blockDim.x) {
    const uint8_t& first = plane.at<uint8_t>(queries.begin + n / across, keys.begin + n % across * step);
    const uint64_t bytes = wide ? reinterpret_cast<const uint64_t&>(first) : first;
    keeps |= bytes != 0;
    hides |= bytes != (wide ? 0x0101010101010101 : 1);
  }
  const int state =
      always | (__syncthreads_or(keeps) ? kKeepsSome : 0) | (__syncthreads_or(hides) ? kHidesSome : 0);
  if (threadIdx.x == 0) tiles.cells[blockIdx.x] = state;
}

}  // namespace

MaskSummary::MaskSummary(const Problem& p, bool owns_keys, int own, int other, bool skip) {
  const Broadcast& mask = p.rules.mask;
  if (!mask) return;
  const int queries = mask.first.query == 0 ? 1 : p.queries, keys = mask.first.key == 0 ? 1 : p.keys;
  const int batch = mask.batch_bytes == 0 ? 1 : p.batch, heads = mask.head_bytes == 0 ? 1 : p.heads;
  const int other_length = owns_keys ? p.queries : p.keys;
  const int cell = std::max<int>(other, std::bit_ceil(unsigned(ceil_div(other_length, kMostCells))));
  const Extent size{heads, ceil_div(owns_keys ? keys : queries, own), ceil_div(other_length, cell), queries,
                    keys};
  memory = Tensor::empty({batch, heads, size.lines, size.cells}, DType::boolean, Device::cuda);
  const auto stride = [&](int dim) { return memory.dim(dim) == 1 ? 0 : memory.strides()[dim]; };
  tiles = {static_cast<uint8_t*>(memory.mutable_raw()),
           stride(0),
           stride(1),
           stride(2),
           std::countr_zero(unsigned(own)),
           std::countr_zero(unsigned(cell))};
  const bool wide = mask.first.key == 1 && (reinterpret_cast<intptr_t>(mask.first.data) | mask.batch_bytes |
                                            mask.head_bytes | mask.first.query |
                                            keys) % 8 ==
                                               0;
  launch(summarise, {memory.numel(), 128}, mask, tiles, size, owns_keys, wide,
         uint8_t(skip ? 0 : kKeepsSome));
}

}  // namespace ft::detail::gpu
