// Hopper's matrix product with an epilogue: a formula that takes the results on their way to memory, and so
// spares a pass over them. A block is persistent, and has three warpgroups:
//  - two consumers each multiply 64 x 256 results, leave them in shared memory as bf16, and go on;
//  - the third applies the epilogue (epilogue.cuh) to those, while the tensor cores work on the next tile.
// No registers are left for a producer, so one of the consumers' warps starts the copies of a and b. Two
// blocks form a cluster and take tiles that lie one above the other. Each loads half of b for both.
#pragma once

#include "flashtape/ops/matmul/epilogue.cuh"
#include "flashtape/ops/tensor_cores/wgmma.cuh"

namespace ft::detail::gpu::hopper {

// How an op multiplies by a weight [out, in].
enum class Direction {
  forward,   // x weight^T
  gated,     // the same, where a tile has 128 gates and then the 128 values that they multiply
  backward,  // dy weight
};

namespace product {

constexpr int kRows = FusedProduct::kTileRows, kColumns = FusedProduct::kTileColumns, kHalf = kColumns / 2;
constexpr int kStepBytes = 128;  // of each row of a
constexpr int kStages = 3;
constexpr int kConsumerWarps = 8, kThreads = 384;

// Where a tile of results starts. Tiles go down a band of rows and then across it, band after band.
struct Place {
  int row, column;
  // Its number among the tiles that read the same a, and among the pairs that read the same b.
  int across, down;
  int band_height;
};

struct Problem {
  CUtensorMap a, b;
  int steps;
  int pairs_down, tiles_across;
  int pairs_in_band;
  int tile_columns;                // between the first columns of two tiles
  int second_half;                 // the columns of b between the two halves of a tile
  const float *a_scale, *b_scale;  // in FP8

  // `count` goes through this block's tiles.
  __device__ unsigned pair_of(unsigned count) const { return blockIdx.x / 2 + count * (gridDim.x / 2); }
  __device__ bool has_tile(unsigned count) const { return pair_of(count) < pairs_down * tiles_across; }
  __device__ Place place_of(unsigned count) const {
    const unsigned pair = pair_of(count), band_size = pairs_in_band * tiles_across, within = pair % band_size;
    const unsigned top = pair / band_size * pairs_in_band, height = min(pairs_in_band, pairs_down - top);
    const int across = within / height, down = within % height;
    return {int(2 * (top + down) + blockIdx.x % 2) * kRows, across * tile_columns, across, down, int(height)};
  }
};

// With kTransposed, b's rows are contiguous, and not its columns. Only 16-bit products can read that.
template <class T, bool kTransposed>
struct Shared {
  struct Stage {
    Tile<kRows, kStepBytes> a;
    std::conditional_t<kTransposed, Tile<kStepBytes / 2, 2 * kHalf>, Tile<kHalf, kStepBytes>> b[2];

    // Of both halves, as the second follows the first.
    __device__ auto b_view() const {
      if constexpr (kTransposed)
        return b[0].columns();
      else
        return b[0].rows();
    }
  };

  Stage stages[kStages];
  Handover handover;
  Pipeline<kStages> pipeline;
};

// Goes through the steps of this block's tiles, and starts the copies of each.
template <class T, bool kTransposed>
struct Loader {
  Shared<T, kTransposed>& shared;
  const Problem& p;
  unsigned count = 0, steps = 0;
  int step = 0;
  Place tile{}, next = p.place_of(0);

  struct Origin {
    Corner corner;
    int column;  // The tensor maps count in 16-bit elements.
  };

  __device__ Origin in_a(const Place& at) const { return {{0, 0, at.row}, step * kStepBytes / 2}; }
  __device__ Origin in_b(const Place& at) const {
    const int column = at.column + blockIdx.x % 2 * p.second_half, depth = step * kStepBytes / 2;
    return kTransposed ? Origin{{0, 0, depth}, column} : Origin{{0, 0, column}, depth};
  }

  // A whole warp calls this.
  __device__ void load_next() {
    if (!p.has_tile(count)) return;
    if (step == 0) tile = next, next = p.place_of(count + p.has_tile(count + 1));
    auto& stage = shared.stages[shared.pipeline.stage(steps)];
    Barrier& ready = shared.pipeline.acquire(steps++);
    if (lane() == 0) {
      const Origin a = in_a(tile), b = in_b(tile);
      stage.a.load(p.a, a.corner, ready.expecting(sizeof(stage)), a.column);
      stage.b[blockIdx.x % 2].load_for_pair(p.b, b.corner, ready, b.column);
      prefetch_share(stage);
    }
    __syncwarp();
    if (++step == p.steps) step = 0, ++count;
  }

  // Three stages do not cover the latency of memory, so the next tile's factors go to L2 meanwhile. The tiles
  // that read the same a or b divide its steps between them.
  __device__ void prefetch_share(const typename Shared<T, kTransposed>::Stage& like) {
    const Origin a = in_a(next), b = in_b(next);
    if (step == next.across) {
      like.a.prefetch(p.a, a.corner, a.column);
      next.across += p.tiles_across;
    }
    if (step == next.down && p.pairs_in_band > 1) {
      like.b[0].prefetch(p.b, b.corner, b.column);
      next.down += next.band_height;
    }
  }
};

template <class T, bool kTransposed>
__device__ void consume(Shared<T, kTransposed>& shared, const Problem& p, int warp) {
  const float scale = p.a_scale ? *p.a_scale * *p.b_scale : 1;
  Loader<T, kTransposed> loader{shared, p};
  const bool loads = warp == 0;
#pragma unroll 1
  for (int ahead = 1; loads && ahead < kStages; ++ahead) loader.load_next();
  unsigned steps = 0;
#pragma unroll 1
  for (unsigned count = 0; p.has_tile(count); ++count) {
    Accumulator<16, kColumns> sums;
    const auto step = [&]<bool kAccumulate>(std::bool_constant<kAccumulate>) {
      const auto& stage = shared.stages[shared.pipeline.stage(steps)];
      shared.pipeline.wait(steps);
      start_product<T, kStepBytes, kAccumulate>(sums, stage.a.rows(warp / 4 * 64), stage.b_view());
      if (loads) loader.load_next();
      await_products<0>(sums);
      shared.pipeline.release_in_pair(steps++);
    };
    step(std::false_type());
#pragma unroll 1
    for (int done = 1; done < p.steps; ++done) step(std::true_type());

    Barrier& stored = shared.handover.pipelines[warp].acquire(count);
    sums.scale(scale);  // Also by 1 in bf16: without it, ptxas spills the rounded sums.
    shared.handover.strips[warp].put(sums.template rounded<BFloat16>(), 0);
    stored.arrive();
  }
}

template <class T, bool kTransposed, class Epilogue>
__global__ void __cluster_dims__(2) __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ Problem p, const __grid_constant__ Epilogue epilogue) {
  auto& shared = shared_memory<Shared<T, kTransposed>>();
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, 2 * kConsumerWarps);
    for (auto& pipeline : shared.handover.pipelines) pipeline.init(32, 2);
  }
  await_cluster();
  if (const int warp = warp_index(); warp < kConsumerWarps) {
    consume(shared, p, warp);
  } else {
#pragma unroll 1
    for (unsigned count = 0; p.has_tile(count); ++count) {
      const Place place = p.place_of(count);
      epilogue(ProductTile{shared.handover, count, warp - kConsumerWarps, place.row, place.column});
    }
  }
  await_cluster();  // The other block arrives on this one's barriers to the end.
}

// For a matrix with contiguous rows. Two bytes of FP8 count as one element.
inline CUtensorMap matrix_map(const Tensor& x, int tile_rows) {
  const int64_t columns = x.dim(1) * int64_t(size_of(x.dtype())) / 2;
  return tensor_map(x.raw(), {columns, x.dim(0), 1, 1}, {columns, 0, 0}, tile_rows);
}

template <class T, Direction kDirection, class Epilogue>
void launch_as(const FusedProduct& factors, const Epilogue& epilogue) {
  constexpr bool kTransposed = kDirection == Direction::backward && !std::is_same_v<T, Float8>;
  constexpr bool kGated = kDirection == Direction::gated;
  const Tensor a = as_rows(factors.a.by_rows), &b = factors.b.by_columns;
  const int64_t row_bytes = a.dim(1) * int64_t(size_of(a.dtype()));
  const int pairs_down = int(ceil_div(a.dim(0), 2 * kRows)), tiles_across = int(ceil_div(b.dim(1), kColumns));
  require(int64_t{pairs_down} * tiles_across <= INT_MAX, "a product can have at most 2^31 tiles");

  // Either all of b stays in L2, or else a band of a does, and b is read once for each band.
  const int64_t cached_bytes = int64_t(properties().l2_bytes) / 8;
  const int64_t bands = ceil_div(a.dim(0) * row_bytes, cached_bytes);
  const bool keeps_b = b.dim(1) * row_bytes <= cached_bytes;
  const auto scale_of = [](const Factor& x) { return x.is_fp8() ? x.scale.data<float>() : nullptr; };
  const Problem p{.a = matrix_map(a, kRows),
                  .b = kTransposed ? matrix_map(b, kStepBytes / 2) : matrix_map(transposed(b), kHalf),
                  .steps = int(ceil_div(row_bytes, kStepBytes)),
                  .pairs_down = pairs_down,
                  .tiles_across = tiles_across,
                  .pairs_in_band = keeps_b ? 1 : int(ceil_div<int64_t>(pairs_down, bands)),
                  .tile_columns = kGated ? kHalf : kColumns,
                  .second_half = kGated ? int(b.dim(1) / 2) : kHalf,
                  .a_scale = scale_of(factors.a),
                  .b_scale = scale_of(factors.b)};
  const int clusters = std::min(pairs_down * tiles_across, properties().multiprocessors / 2);
  launch(kernel<T, kTransposed, Epilogue>, {2 * clusters, kThreads, sizeof(Shared<T, kTransposed>)}, p,
         epilogue);
}

}  // namespace product

template <Direction kDirection, class Epilogue>
void launch_product(const FusedProduct& factors, const Epilogue& epilogue) {
  factors.a.is_fp8() ? product::launch_as<Float8, kDirection>(factors, epilogue)
                     : product::launch_as<BFloat16, kDirection>(factors, epilogue);
}

}  // namespace ft::detail::gpu::hopper
