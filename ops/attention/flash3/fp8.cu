#include "flashtape/ops/attention/flash3/fp8.cuh"

namespace ft::detail::gpu::hopper {
namespace {

constexpr int kThreads = 256;
constexpr float kLargest = 448;  // in e4m3

// A block's rows of one head. A thread has 8 elements of every kStride-th row.
template <class T, int D>
struct Source {
  static constexpr int kLanes = D / 8;
  static constexpr int kStride = kThreads / kLanes;

  __device__ Source(const FusedCall& call, const Strided& x, bool of_keys, const PaddedRows& layout,
                    int block_rows)
      : stride(x.row) {
    const unsigned heads = of_keys ? call.kv_heads : call.heads;
    const unsigned blocks = ceil_div(of_keys ? call.keys : call.queries, block_rows);
    const Sequence sequence = call.sequence(blockIdx.x / heads / blocks);
    const int head = blockIdx.x % heads, first = blockIdx.x / heads % blocks * block_rows;
    const int start = of_keys ? sequence.first_key : sequence.first_query;
    rows = min(block_rows, (of_keys ? sequence.scores.columns : sequence.scores.rows) - first);
    tile = (layout.first_row(call, sequence.index, start, head) + first) / kFp8Rows;
    data = column() < x.size ? x.at<T>(sequence.index, start + first, head) + column() : nullptr;
  }

  __device__ static int row(int step) { return threadIdx.x / kLanes + step * kStride; }
  __device__ static int column() { return threadIdx.x % kLanes * 8; }
  __device__ Pack<T, 8> read(int i) const {
    return data != nullptr && i < rows ? load<8>(data + i * stride) : Pack<T, 8>{};
  }

  const T* data;
  int64_t stride, tile;
  int rows;
};

// What brings the block's largest magnitude to the top of the type.
__device__ float block_scale(float largest) {
  __shared__ float of_warp[kThreads / 32];
  of_warp[threadIdx.x / 32] = warp_reduce(largest, Max());
  __syncthreads();
  return fmaxf(warp_reduce<kThreads / 32>(of_warp[lane() % (kThreads / 32)], Max()) / kLargest, 1e-15F);
}

// The fast Walsh-Hadamard transform of a row that is spread over D / 8 lanes. It grows the row by sqrt(D).
template <int D>
__device__ void hadamard(float (&x)[8]) {
  unrolled<12>([&](int butterfly) {
    const int distance = 1 << butterfly / 4, pair = butterfly % 4;
    const int i = pair / distance * 2 * distance + pair % distance;
    const float first = x[i];
    x[i] = first + x[i + distance];
    x[i + distance] = first - x[i + distance];
  });
#pragma unroll
  for (int distance = 1; distance < D / 8; distance *= 2) {
    const float sign = (lane() & distance) != 0 ? -1 : 1;
    unrolled<8>([&](int i) { x[i] = fmaf(sign, x[i], __shfl_xor_sync(~0U, x[i], distance)); });
  }
}

template <class T, int D>
__global__ void __launch_bounds__(kThreads)
    rotate_and_round(const __grid_constant__ FusedCall call, bool of_keys, Fp8Tensor out) {
  using From = Source<T, D>;
  constexpr int kSteps = kFp8Rows / From::kStride;
  const From from(call, of_keys ? call.k : call.q, of_keys, out.layout, kFp8Rows);
  if (from.rows <= 0) return;
  const uint32_t signs = Philox(0)(From::column()).word[0];
  Pack<T, 8> given[kSteps];
  unrolled<kSteps>([&](int step) { given[step] = from.read(From::row(step)); });
  float x[kSteps][8];
  float largest = 0;
  unrolled<kSteps>([&](int step) {
    unrolled<8>([&](int i) { x[step][i] = widen(given[step].at[i]) * (signs >> i & 1 ? -1.F : 1.F); });
    hadamard<D>(x[step]);
    unrolled<8>([&](int i) { largest = fmaxf(largest, fabsf(x[step][i])); });
  });

  const float scale = block_scale(largest), inverse = 1 / scale;
  if (threadIdx.x == 0) out.scales[from.tile] = scale * rsqrtf(D);
  auto& tile = static_cast<Tile<kFp8Rows, D>*>(out.tiles)[from.tile];
  unrolled<kSteps>([&](int step) {
    const auto four = [&](const float* y) {
      return round_to_fp8(y[0] * inverse, y[1] * inverse, y[2] * inverse, y[3] * inverse);
    };
    auto* halves = reinterpret_cast<uint2*>(&tile.chunk(From::row(step), From::column() / 16));
    halves[From::column() / 8 % 2] = {four(x[step]), four(x[step] + 4)};
  });
}

template <class T, int D>
__global__ void __launch_bounds__(kThreads)
    transpose_and_round(const __grid_constant__ FusedCall call, Fp8Tensor out) {
  using From = Source<T, D>;
  const From from(call, call.v, true, out.layout, kFp8ValueBlock);
  if (from.rows <= 0) return;
  float largest = 0;
#pragma unroll 8
  for (int step = 0; step < kFp8ValueBlock / From::kStride; ++step) {
    const Pack<T, 8> x = from.read(From::row(step));
    unrolled<8>([&](int i) { largest = fmaxf(largest, fabsf(widen(x.at[i]))); });
  }
  const float scale = block_scale(largest), inverse = 1 / scale;

  // A thread gathers 16 keys of its 8 columns, which is one chunk in each of 8 rows of a tile.
  for (int key = 16 * From::row(0); key < round_up(from.rows, kFp8Rows); key += 16 * From::kStride) {
    Pack<T, 8> x[16];
    unrolled<16>([&](int slot) { x[slot] = from.read(key + DropoutMask::position_of(slot / 4, slot % 4)); });
    const int64_t index = from.tile + key / kFp8Rows;
    out.scales[index] = scale;
    unrolled<8>([&](int i) {
      const auto y = [&](int slot) { return widen(x[slot].at[i]) * inverse; };
      const auto four = [&](int slot) {
        return round_to_fp8(y(slot), y(slot + 1), y(slot + 2), y(slot + 3));
      };
      static_cast<Tile<D, kFp8Rows>*>(out.tiles)[index].chunk(From::column() + i, key % kFp8Rows / 16) = {
          four(0), four(4), four(8), four(12)};
    });
  }
}

}  // namespace

void with_fp8_inputs(const FusedCall& call, const std::function<void(const Fp8Inputs&)>& kernel) {
  std::vector<Tensor> held;
  const auto allocate = [&](int heads, int rows, int64_t tile_bytes) {
    const PaddedRows layout(call, heads, rows, kFp8Rows);
    const int64_t tiles = layout.size() / kFp8Rows;
    void* data =
        held.emplace_back(Tensor::empty({tiles, tile_bytes}, DType::boolean, Device::cuda)).mutable_raw();
    return Fp8Tensor{
        layout, data,
        held.emplace_back(Tensor::empty({tiles}, DType::f32, Device::cuda)).mutable_data<float>()};
  };
  const auto grid = [&](int heads, int rows, int block_rows) {
    return Grid{int64_t{call.batch} * heads * ceil_div(rows, block_rows), kThreads};
  };
  dispatch_kernel<64, 128>(call, [&]<class T, int D>() {
    const Fp8Inputs inputs{allocate(call.heads, call.query_rows, sizeof(Tile<kFp8Rows, D>)),
                           allocate(call.kv_heads, call.key_rows, sizeof(Tile<kFp8Rows, D>)),
                           allocate(call.kv_heads, call.key_rows, sizeof(Tile<D, kFp8Rows>))};
    launch(rotate_and_round<T, D>, grid(call.heads, call.queries, kFp8Rows), call, false, inputs.q);
    launch(rotate_and_round<T, D>, grid(call.kv_heads, call.keys, kFp8Rows), call, true, inputs.k);
    launch(transpose_and_round<T, D>, grid(call.kv_heads, call.keys, kFp8ValueBlock), call, inputs.v);
    kernel(inputs);
  });
}

}  // namespace ft::detail::gpu::hopper

void ft::detail::Fp8Quantization::cuda() const {
  gpu::hopper::with_fp8_inputs(call, [](const auto&) {});
}
