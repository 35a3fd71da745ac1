// dz = (dy weight) * gelu'(z) in one kernel, so that the product never goes to memory. Blocks are persistent.
// Two consumers take every other tile, so one's slopes are computed under the other's products.
#include "flashtape/ops/matmul/gelu_gradient.h"
#include "flashtape/ops/tensor_cores/wgmma.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kSide = GeluProduct::kSide, kDepth = 64, kStages = 5;

struct Problem {
  CUtensorMap dy, weight, z, dz;
  int tiles, across, steps, width;
  float* sums;

  __device__ int row(int tile) const { return tile / across * kSide; }
  __device__ int column(int tile) const { return tile % across * kSide; }
};

struct Shared {
  struct Stage {
    Tile<kSide, 2 * kDepth> dy;
    Tile<kDepth, 2 * kSide> weight;
  };
  using Strip = Tile<16, 2 * kSide>;

  Stage stages[kStages];
  Strip strips[8][2];  // a warp's rows in each half of its tile: z, and then dz in its place
  Barrier z_ready[8];
  Pipeline<kStages> pipeline;
};

__device__ void produce(Shared& shared, const Problem& p) {
  unsigned count = 0;
  for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    for (int step = 0; step < p.steps; ++step, ++count) {
      Shared::Stage& stage = shared.stages[shared.pipeline.stage(count)];
      Barrier& ready = shared.pipeline.acquire(count).expecting(sizeof(stage));
      stage.dy.load(p.dy, {0, 0, p.row(tile)}, ready, kDepth * step);
      stage.weight.load(p.weight, {0, 0, kDepth * step}, ready, p.column(tile));
    }
  }
}

// Turns a strip of z into dz, and adds dz to this lane's share of the columns' sums.
template <class T, class Slope>
__device__ void apply_slopes(Accumulator<16, kSide>& dh, Shared::Strip& strip, float (&sums)[kSide / 4]) {
  unrolled<kSide / 16>([&](int n) {
    uint32_t pairs[4];
    strip.get(pairs, 0, n);
    unrolled<4>([&](int i) {
      const auto z = bit_cast<Pack<T, 2>>(pairs[i]);
      float dz[2];
      unrolled<2>([&](int j) {
        dz[j] = Slope()(widen(z.at[j]), dh.at(i % 2, 16 * n + i / 2 * 8 + j));
        sums[4 * n + i / 2 * 2 + j] += dz[j];
      });
      pairs[i] = round_pair<T>(dz[0], dz[1]);
    });
    strip.put(pairs, 0, n);
  });
}

// Lanes kDistance apart have the same columns. Each takes one half of the first 2 kKept, and adds it up.
template <int kKept, int kDistance>
__device__ void halve(float (&sums)[kSide / 4]) {
  const bool upper = (lane() & kDistance) != 0;
  unrolled<kKept>([&](int i) {
    const float kept = upper ? sums[kKept + i] : sums[i], given = upper ? sums[i] : sums[kKept + i];
    sums[i] = kept + __shfl_xor_sync(~0U, given, kDistance);
  });
}

template <class T, class Slope>
__device__ void consume(Shared& shared, const Problem& p, int consumer, int warp) {
  const Turns<2> turns(consumer);
  auto& strips = shared.strips[4 * consumer + warp];
  Barrier& z_ready = shared.z_ready[4 * consumer + warp];
  for (int turn = consumer, tile; (tile = blockIdx.x + turn * gridDim.x) < p.tiles; turn += 2) {
    const Corner corner{0, 0, p.row(tile) + 16 * warp};
    const int column = p.column(tile);
    Accumulator<16, kSide> dh[2] = {};
    unsigned count = turn * p.steps;
    turns.await();
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, ++count) {
      const Shared::Stage& stage = shared.stages[shared.pipeline.stage(count)];
      shared.pipeline.wait(count);
      unrolled<2>([&](int half) {
        start_product<T, 2 * kDepth, true>(dh[half], stage.dy.rows(64 * half), stage.weight.columns());
      });
      if (step == 0 && lane() == 0) {
        await_blocks_read();
        z_ready.expecting(sizeof(strips));
        unrolled<2>([&](int half) { strips[half].load(p.z, corner.down(64 * half), z_ready, column); });
      }
      __syncwarp();
      await_products<2>();
      if (step > 0) shared.pipeline.release(count - 1);
    }
    turns.pass();
    await_products<0>(dh[0], dh[1]);
    shared.pipeline.release(count - 1);

    float sums[kSide / 4] = {};
    z_ready.wait(turn / 2 % 2);
    unrolled<2>([&](int half) {
      apply_slopes<T, Slope>(dh[half], strips[half], sums);
      publish_shared_stores();
      __syncwarp();
      if (lane() == 0) strips[half].store(p.dz, corner.down(64 * half), column);
    });
    halve<16, 16>(sums), halve<8, 8>(sums), halve<4, 4>(sums);
    float* to = p.sums + (int64_t{tile / p.across} * 4 + warp) * p.width;
    unrolled<2>([&](int i) {
      const int at = column + 16 * lane_row() + 8 * i + lane_column();
      if (at < p.width) store(to + at, Pack<float, 2>{sums[2 * i], sums[2 * i + 1]});
    });
  }
  if (lane() == 0) await_blocks_read();
}

template <class T, class Slope>
__global__ void __launch_bounds__(384, 1) gelu_product_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, 4);
    for (Barrier& ready : shared.z_ready) ready.init(1);
  }
  split_roles<2, 40>(
      [&](int) {
        if (threadIdx.x == 0) produce(shared, p);
      },
      [&](int consumer, int warp) { consume<T, Slope>(shared, p, consumer, warp); });
}

}  // namespace

void GeluProduct::cuda() const {
  const auto map = [](const Tensor& x, int tile_rows) {
    return tensor_map(x.raw(), {x.dim(1), x.dim(0), 1, 1}, {x.dim(1), 0, 0}, tile_rows);
  };
  const int width = int(z.dim(1)), across = ceil_div(width, kSide);
  const Problem p{map(dy, kSide),
                  map(weight, kDepth),
                  map(z, 16),
                  map(dz, 16),
                  int(ceil_div(z.dim(0), kSide)) * across,
                  across,
                  int(ceil_div(dy.dim(1), kDepth)),
                  width,
                  sums.mutable_data<float>()};
  const auto kernel_for = [&]<class Slope>(Slope) {
    return z.dtype() == DType::bf16 ? gelu_product_kernel<BFloat16, Slope>
                                    : gelu_product_kernel<Float16, Slope>;
  };
  launch(relu_squared ? kernel_for(Activation<ReluSquared>()) : kernel_for(Activation<Gelu>()),
         {std::min(p.tiles, properties().multiprocessors), 384, sizeof(Shared)}, p);
}

}  // namespace ft::detail
