// Cross entropy inside the product that makes the logits z. That product stores e = exp(z - offset), and each
// tile's sum of a row of e. Then softmax = e / sum, so the gradient is a row of e times one factor, but for
// the target's element. That factor can be applied to the narrow side of both gradient products.
//
// The offset must be known before the row's maximum is. bf16 has the range of f32, so it need not be close,
// and the target's logit serves. Only a tile whose logits are far above that takes its own maximum instead,
// and only such a row of e is passed over again.
#include "flashtape/ops/loss/logits_product.h"
#include "flashtape/ops/matmul/fused_product.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr float kMostAboveOffset = 40, kLargestSum = 2e17F;  // about e^40
// A larger logit may be rounded by so much that it is no safe offset, so every tile takes its maximum.
constexpr float kLargestOffset = 256, kNoOffset = -1e30F;

// Until a row is finished, its two terms hold these.
struct RowNotes {
  float offset;  // infinite if the row does not count, which makes e zero
  float chosen;  // the target's logit as the product gave it, before any cap
};

struct alignas(8) TileSum {
  float offset, sum;
};

struct Chunk {
  int rows, width, classes, tiles_across;
  IndexCheck is_class;
  float softcap, inverse_softcap;
  const int32_t* targets;
  RowNotes* notes;
  TileSum* tile_sums;
  float* row_factors;
  BFloat16* e;  // or null

  __device__ float squashed(float logit) const { return math::tanh<false>(logit * inverse_softcap); }
  __device__ float capped(float logit) const { return softcap == 0 ? logit : softcap * squashed(logit); }
};

// A warp takes a row.
__global__ void __launch_bounds__(256)
    choose_offsets(const __grid_constant__ Chunk chunk, Matrix x, Matrix weight, int depth) {
  const int row = int(global_thread() / 32);
  if (row >= chunk.rows) return;
  const int32_t target = chunk.targets[row];
  float offset = kInfinity<float>;
  if (target >= 0 && chunk.is_class(target)) {
    float logit = 0;
    for (int column = lane() * Run::kSize; column < depth; column += 32 * Run::kSize) {
      const Run a(x.read(row, column)), b(weight.read(target, column));
      unrolled<Run::kSize>([&](int j) { logit += a.at[j] * b.at[j]; });
    }
    logit = chunk.capped(warp_reduce(logit, Plus()));
    offset = fabsf(logit) <= kLargestOffset ? logit : kNoOffset;
  }
  if (lane() == 0) chunk.notes[row].offset = offset;
}

// With a cap, what is stored is e times the cap's slope.
template <bool kCapped>
struct Exponentiate {
  Chunk chunk;
  Matrix stored;

  struct Inputs {
    int32_t target;
    float offset;
  };

  // Gives e, and returns this lane's sum of it.
  __device__ static float exponentiate(const Run (&z)[2], float offset, Run (&e)[2]) {
    unrolled<2>([&](int i) {
      e[i] = make_run([&](int j) { return fast_exp2(fmaf(z[i].at[j], kLog2E, -offset * kLog2E)); });
    });
    const Run pairs = e[0] + e[1];
    const float* x = pairs.at;
    return (x[0] + x[1]) + (x[2] + x[3]) + ((x[4] + x[5]) + (x[6] + x[7]));
  }

  // The same where some columns are padding, or where the logits may be too far above the offset.
  __device__ TileSum exponentiate_with_care(Run (&z)[2], int column, float offset, Run (&e)[2]) const {
    float most = -kInfinity<float>;
    unrolled<2 * Run::kSize>([&](int n) {
      const int i = n / Run::kSize, j = n % Run::kSize;
      if (column + i * ProductTile::kHalf + j >= chunk.classes) z[i].at[j] = -kInfinity<float>;
      most = fmaxf(most, z[i].at[j]);
    });
    most = warp_reduce<ProductTile::kLanesOfARow>(most, Max());
    if (most > offset + kMostAboveOffset) offset = most;
    unrolled<2>([&](int i) { z[i] = make_run([&](int j) { return z[i].at[j] - offset; }); });
    return {offset, exponentiate(z, 0, e)};
  }

  __device__ void operator()(const ProductTile& tile) const {
    const int column = tile.column();
    const bool has_padding = tile.first_column + FusedProduct::kTileColumns > chunk.classes;
    const auto read = [&](int row) {
      const int last = min(row, chunk.rows - 1);
      return Inputs{chunk.targets[last], chunk.notes[last].offset};
    };
    const auto apply = [&](int row, const Run(&product)[2], const Inputs& in) {
      Run squashed[2], z[2]{product[0], product[1]}, e[2];
      if constexpr (kCapped) {
        unrolled<2>([&](int i) {
          squashed[i] = make_run([&](int j) { return chunk.squashed(product[i].at[j]); });
          z[i] = make_run([&](int j) { return chunk.softcap * squashed[i].at[j]; });
        });
      }
      TileSum of_lane{in.offset, exponentiate(z, in.offset, e)};
      if (__any_sync(~0U, has_padding || !(of_lane.sum < kLargestSum)))
        of_lane = exponentiate_with_care(z, column, in.offset, e);
      unrolled<2>([&](int i) {
        const Run slopes = make_run([&](int j) { return 1 - squashed[i].at[j] * squashed[i].at[j]; });
        stored.write(row, column + i * tile.kHalf, kCapped ? e[i] * slopes : e[i]);
      });
      const bool has_target = unsigned(in.target - tile.first_column) < FusedProduct::kTileColumns;
      if (has_target && tile.leads_row() && row < chunk.rows)
        chunk.notes[row].chosen = tile.at(row, in.target);
      return of_lane;
    };
    tile.each_row(tile.kHalf, read, apply, [&](int first_row, TileSum(&sums)[ProductTile::kBatch]) {
      for (TileSum& of_row : sums) of_row.sum = warp_reduce<ProductTile::kLanesOfARow>(of_row.sum, Plus());
      unrolled<ProductTile::kBatch>([&](int i) {
        const int row = first_row + 2 * i, across = tile.first_column / FusedProduct::kTileColumns;
        if (tile.leads_row() && row < chunk.rows)
          chunk.tile_sums[int64_t{row} * chunk.tiles_across + across] = sums[i];
      });
    });
  }
};

// A warp brings a row of e to one offset, a tile at a time.
__device__ void move_to_offset(const Chunk& chunk, int row, const TileSum* tiles, float offset) {
  for (int tile = 0; tile < chunk.tiles_across; ++tile) {
    const int column = tile * FusedProduct::kTileColumns + lane() * Run::kSize;
    if (column >= chunk.width) break;
    auto& packed = *reinterpret_cast<uint4*>(chunk.e + int64_t{row} * chunk.width + column);
    const Run e(packed);
    const float factor = math::exp(tiles[tile].offset - offset);
    packed = make_run([&](int j) { return e.at[j] * factor; }).packed();
  }
  __syncwarp();
}

// A warp takes a row.
__global__ void __launch_bounds__(256) finish_rows(const __grid_constant__ Chunk chunk) {
  const int row = int(global_thread() / 32);
  if (row >= chunk.rows) return;
  const RowNotes notes = chunk.notes[row];
  Pack<float, 2> terms{};
  float factor = 0;
  if (notes.offset != kInfinity<float>) {
    const TileSum* tiles = chunk.tile_sums + int64_t{row} * chunk.tiles_across;
    float offset = notes.offset, sum = 0;
    for (int tile = lane(); tile < chunk.tiles_across; tile += 32) offset = fmaxf(offset, tiles[tile].offset);
    offset = warp_reduce(offset, Max());
    for (int tile = lane(); tile < chunk.tiles_across; tile += 32)
      sum += tiles[tile].sum * math::exp(tiles[tile].offset - offset);
    sum = warp_reduce(sum, Plus());

    const float chosen = chunk.capped(notes.chosen);
    terms = {offset - chosen + logf(sum), 1};
    factor = 1 / sum;
    if (chunk.e != nullptr) {
      if (offset != notes.offset) move_to_offset(chunk, row, tiles, offset);
      const float squashed = chunk.softcap == 0 ? 0 : chunk.squashed(notes.chosen);
      const float gradient = (math::exp(chosen - offset) - sum) * (1 - squashed * squashed);
      if (lane() == 0) chunk.e[int64_t{row} * chunk.width + chunk.targets[row]] = narrow<BFloat16>(gradient);
    }
  }
  __syncwarp();
  if (lane() != 0) return;
  store(reinterpret_cast<float*>(chunk.notes + row), terms);
  chunk.row_factors[row] = factor;
}

}  // namespace

void LogitsProduct::cuda() const {
  const Chunk chunk{.rows = int(x.dim(0)),
                    .width = int(weight.dim(0)),
                    .classes = classes,
                    .tiles_across = int(tile_sums.dim(1)),
                    .is_class = is_class,
                    .softcap = softcap,
                    .inverse_softcap = softcap == 0 ? 0 : 1 / softcap,
                    .targets = targets.data<int32_t>(),
                    .notes = static_cast<RowNotes*>(terms.mutable_raw()),
                    .tile_sums = static_cast<TileSum*>(tile_sums.mutable_raw()),
                    .row_factors = row_factors.mutable_data<float>(),
                    .e = dlogits.defined() ? dlogits.mutable_data<BFloat16>() : nullptr};
  const Grid warp_for_each_row = threads_for(32 * x.dim(0));
  launch(choose_offsets, warp_for_each_row, chunk, Matrix(x), Matrix(weight), int(x.dim(1)));
  softcap == 0 ? launch_product<Direction::forward>(product, Exponentiate<false>{chunk, Matrix(dlogits)})
               : launch_product<Direction::forward>(product, Exponentiate<true>{chunk, Matrix(dlogits)});
  launch(finish_rows, warp_for_each_row, chunk);
}

}  // namespace ft::detail
