// The vocabulary in which an epilogue of Hopper's product (fused_product.cuh) is written. An epilogue is a
// struct with
//   __device__ void operator()(const ProductTile& tile) const;
// which each lane of four warps calls for each tile of 128 x 256 results. In each row that a lane visits, it
// gets the same two runs of 8 neighbouring columns, and 16 neighbouring lanes have the whole row.
#pragma once

#include "flashtape/ops/matmul/fused_product.h"
#include "flashtape/ops/tensor_cores/tile.cuh"

namespace ft::detail::gpu::hopper {

// 8 neighbouring elements of a row. In memory, and while they wait in registers, they are a uint4 of bf16.
struct Run {
  static constexpr int kSize = 8;
  float at[kSize] = {};

  Run() = default;
  __device__ explicit Run(uint4 packed) {
    const uint32_t pairs[]{packed.x, packed.y, packed.z, packed.w};
    unrolled<4>([&](int i) {
      at[2 * i] = __uint_as_float(pairs[i] << 16);
      at[2 * i + 1] = __uint_as_float(pairs[i] & 0xFFFF0000);
    });
  }

  __device__ uint4 packed() const {
    const auto pair = [&](int i) { return round_pair<BFloat16>(at[2 * i], at[2 * i + 1]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

// The run whose element j is f(j).
template <class F>
__device__ Run make_run(F f) {
  Run run;
  unrolled<Run::kSize>([&](int j) { run.at[j] = f(j); });
  return run;
}

__device__ inline Run operator+(const Run& a, const Run& b) {
  return make_run([&](int j) { return a.at[j] + b.at[j]; });
}

__device__ inline Run operator*(const Run& a, const Run& b) {
  return make_run([&](int j) { return a.at[j] * b.at[j]; });
}

// A bf16 tensor with contiguous rows. What lies outside it reads as zeros and is not written, and so does all
// of an undefined tensor.
class Matrix {
 public:
  explicit Matrix(const Tensor& x) {
    if (!x.defined()) return;
    const Tensor matrix = as_rows(x);
    data_ = const_cast<BFloat16*>(matrix.data<BFloat16>());
    rows_ = int(matrix.dim(0));
    columns_ = int(matrix.dim(1));
    row_bytes_ = unsigned(sizeof(BFloat16) * matrix.strides()[0]);
  }

  __device__ uint4 read(int row, int column) const { return has(row, column) ? *at(row, column) : uint4{}; }
  __device__ void write(int row, int column, uint4 packed) const {
    if (has(row, column)) *at(row, column) = packed;
  }
  __device__ void write(int row, int column, const Run& run) const { write(row, column, run.packed()); }

 private:
  __device__ bool has(int row, int column) const { return row < rows_ && column < columns_; }
  __device__ uint4* at(int row, int column) const {
    return reinterpret_cast<uint4*>(reinterpret_cast<char*>(data_ + column) +
                                    uint64_t{unsigned(row)} * row_bytes_);
  }

  BFloat16* data_ = nullptr;
  int rows_ = 0, columns_ = 0;
  unsigned row_bytes_ = 0;
};

// Follows the largest magnitude that a lane writes, which FP8 takes its scale from.
class Largest {
 public:
  __device__ uint4 of(const Run& run) {
    const uint4 packed = run.packed();
    for (const uint32_t pair : {packed.x, packed.y, packed.z, packed.w})
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair_) : "r"(pair));
    return packed;
  }
  // Raises *largest, unless it is null. Magnitudes compare as their bits do.
  __device__ void report(float* largest) const {
    const uint32_t bits = __reduce_max_sync(~0U, max(pair_ << 16 & 0x7FFF0000, pair_ & 0x7FFF0000));
    if (largest != nullptr && lane() == 0) atomicMax(reinterpret_cast<uint32_t*>(largest), bits);
  }

 private:
  uint32_t pair_ = 0;  // of bf16, with any signs
};

// Where the consumers leave a tile, rounded to bf16: a strip of 16 rows for each of their warps.
struct Handover {
  static constexpr int kStrips = FusedProduct::kTileRows / 16;
  Tile<16, 2 * FusedProduct::kTileColumns> strips[kStrips];
  Pipeline<1, true> pipelines[kStrips];
};

// A tile of the product, as one lane sees it.
struct ProductTile {
  static constexpr int kLanesOfARow = 16, kBatch = 4, kHalf = FusedProduct::kTileColumns / 2;
  static constexpr int kNoRow = 1 << 30;  // past the end of any matrix
  Handover& handover;
  unsigned count;  // of this block's tiles so far
  int warp;
  int first_row, first_column;

  // Where the lane's first run starts, if its second is `distance` further, which is a power of two.
  __device__ int column(int distance = kHalf) const { return first_column + offset(distance); }
  __device__ static bool leads_row() { return lane() % kLanesOfARow == 0; }

  // One result in a row that each_row is visiting.
  __device__ float at(int row, int column) const {
    const int i = row - first_row, j = column - first_column;
    return widen(reinterpret_cast<const BFloat16*>(&handover.strips[i / 16].chunk(i % 16, j / 8))[j % 8]);
  }

  // Calls apply(row, runs, read(row)) for each of the lane's rows, also those past the product's last. A lone
  // warp must hide its own latencies, so rows come in batches, two apart, and each is read a batch ahead.
  // After a batch, finish(its first row, what apply returned for each) can do the rest for all at once.
  template <class Read, class Apply, class Finish>
  __device__ void each_row(int distance, Read read, Apply apply, Finish finish) const {
    constexpr int kStride = 2 * kBatch * FusedProduct::kEpilogueWarps;
    const int chunk = offset(distance) / Run::kSize;
    int in_tile = 2 * kBatch * warp + lane() / kLanesOfARow;
    decltype(read(0)) inputs[kBatch];
    unrolled<kBatch>([&](int i) { inputs[i] = read(first_row + in_tile + 2 * i); });
#pragma unroll 1
    for (; in_tile < FusedProduct::kTileRows; in_tile += kStride) {
      const int strip = in_tile / 16, row = first_row + in_tile;
      const int next_row = in_tile + kStride < FusedProduct::kTileRows ? row + kStride : kNoRow;
      uint4 packed[kBatch][2];
      handover.pipelines[strip].wait(count);
      unrolled<2 * kBatch>([&](int i) {
        packed[i / 2][i % 2] =
            handover.strips[strip].chunk(in_tile % 16 + i / 2 * 2, chunk + i % 2 * distance / Run::kSize);
      });
      decltype(apply(row, {Run(), Run()}, inputs[0])) returned[kBatch];
      unrolled<kBatch>([&](int i) {
        returned[i] = apply(row + 2 * i, {Run(packed[i][0]), Run(packed[i][1])}, inputs[i]);
        inputs[i] = read(next_row + 2 * i);
      });
      handover.pipelines[strip].release(count);
      finish(row, returned);
    }
  }

  // The same for an epilogue that has nothing to finish.
  template <class Read, class Apply>
  __device__ void each_row(int distance, Read read, Apply apply) const {
    each_row(
        distance, read,
        [&](int row, const Run(&runs)[2], const auto& inputs) { return apply(row, runs, inputs), 0; },
        [](int, const auto&) {});
  }

  // And for one that reads nothing either: apply(row, runs).
  template <class Apply>
  __device__ void each_row(Apply apply) const {
    each_row(
        kHalf, [](int) { return 0; }, [&](int row, const Run(&runs)[2], int) { apply(row, runs); });
  }

 private:
  __device__ static int offset(int distance) {
    const int position = lane() % kLanesOfARow * Run::kSize, within = position & (distance - 1);
    return 2 * (position - within) + within;
  }
};

}  // namespace ft::detail::gpu::hopper
