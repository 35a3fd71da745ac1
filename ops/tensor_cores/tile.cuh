// Hopper's vocabulary for space: tiles in shared memory, and the copy engine (TMA) that fills them.
#pragma once

#include <cuda.h>

#include <array>

#include "flashtape/ops/tensor_cores/pipeline.cuh"

namespace ft::detail::gpu::hopper {

// Describes 16-bit matrices to the copy engine, for tiles of `tile_rows`. The sizes are of the columns, rows,
// heads and batch, and the strides of the last three. What lies outside reads as zeros, and is not written.
inline CUtensorMap tensor_map(const void* data, std::array<int64_t, 4> shape, std::array<int64_t, 3> stride,
                              int tile_rows) {
  CUtensorMap map{};
  if (shape[1] == 0) return map;
  cuuint64_t sizes[4], strides[3];
  std::copy(shape.begin(), shape.end(), sizes);
  for (int i = 0; i < 3; ++i) strides[i] = sizes[i + 1] == 1 ? 16 : 2 * stride[i];
  const cuuint32_t box[4] = {64, cuuint32_t(tile_rows), 1, 1}, steps[4] = {1, 1, 1, 1};
  static const auto encode = FT_DRIVER(cuTensorMapEncodeTiled);
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA: the driver refused a tensor map (error ", int(status), ")");
  return map;
}

// Where a tile starts in such a tensor.
struct Corner {
  int batch, head, row;

  __device__ Corner down(int rows) const { return {batch, head, row + rows}; }
};

// Starts a copy of contiguous bytes, which `ready` must be expecting.
template <class Block>
__device__ void load_block(Block& to, const Block* from, Barrier& ready) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(&to)),
      "l"(from), "n"(sizeof(Block)), "r"(ready.address())
      : "memory");
}

// Starts to store a block of floats in global memory, or to add it to what is there.
template <class Block>
__device__ void store_block(float* to, const Block& from, bool add) {
  if (add) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(&from)), "n"(sizeof(Block))
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(&from)), "n"(sizeof(Block))
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;");
}

// Wait until this thread's blocks have left shared memory, or until they have landed.
__device__ inline void await_blocks_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ inline void await_blocks_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Ordinary stores to shared memory need this before the copy engine or the tensor cores read them.
__device__ inline void publish_shared_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Part of a tile as an operand of wgmma. The product's sum runs along the tile's rows, or if kTransposed down
// its columns, in steps of 32 bytes or of 16 rows.
template <int kSlabBytes, bool kTransposed>
struct View {
  static constexpr int kIsTransposed = kTransposed ? 1 : 0;
  uint32_t corner;  // a shared address, in units of 16 bytes

  // The start; the distance between slabs; the distance between groups of 8 rows; and the 128-byte swizzle.
  __device__ uint64_t descriptor(int step) const {
    const int offset = kTransposed ? step * 16 * 128 : step / 4 * kSlabBytes + step % 4 * 32;
    const uint32_t low = corner + (offset / 16 + (kSlabBytes / 16 << 16));
    return uint64_t{1024 / 16 | 1U << 30} << 32 | low;
  }
};

// Rows of kBytes, stored as slabs that are 128 bytes wide. Within a row of a slab, the 16-byte chunks are
// permuted by the row's number, so that 8 rows of a column lie in different banks.
template <int kRows, int kBytes>
struct alignas(1024) Tile {
  static constexpr int kSlabs = ceil_div(kBytes, 128);
  static constexpr int kSlabBytes = kRows * 128;
  uint4 chunks[kSlabs][kRows][8];

  __device__ uint4& chunk(int row, int index) { return chunks[index / 8][row][(index ^ row) % 8]; }

  __device__ View<kSlabBytes, false> rows(int first = 0) const {
    return {(address_in_block() + first * 128) / 16};
  }
  // Of 16-bit elements.
  __device__ View<kSlabBytes, true> columns(int first = 0) const {
    return {(address_in_block() + first / 64 * kSlabBytes + first % 64 * 2) / 16};
  }

  // Starts a copy, which `ready` must be expecting.
  __device__ void load(const CUtensorMap& map, Corner at, Barrier& ready, int column = 0) {
    unrolled<kSlabs>([&](int slab) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
          "%4, %5}], [%6];" ::"r"(shared_address(chunks[slab])),
          "l"(&map), "r"(column + 64 * slab), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(ready.address())
          : "memory");
    });
  }

  // The same into this tile of both blocks of a cluster, each of whose `ready` must be expecting it.
  __device__ void load_for_pair(const CUtensorMap& map, Corner at, Barrier& ready, int column) {
    unrolled<kSlabs>([&](int slab) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
          "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(chunks[slab])),
          "l"(&map), "r"(column + 64 * slab), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(ready.address()),
          "h"(uint16_t{3})
          : "memory");
    });
  }

  // Brings a tile to L2, for a load that cannot start yet.
  __device__ static void prefetch(const CUtensorMap& map, Corner at, int column = 0) {
    unrolled<kSlabs>([&](int slab) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                   "r"(column + 64 * slab), "r"(at.row), "r"(at.head), "r"(at.batch));
    });
  }

  // A warp stores 16 whole rows.
  __device__ void put(const Operand<16, kBytes / 2>& x, int row) {
    unrolled<kBytes / 32>([&](int n) {
      const auto& block = x.block[0][n];
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(lane_address(row, n)),
          "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
          : "memory");
    });
  }

 private:
  // In a cluster, the high bits of a shared address are the block's rank.
  __device__ uint32_t address_in_block() const { return shared_address(this) % (1 << 18); }

  __device__ uint32_t lane_address(int row, int n) const {
    return shared_address(&chunks[n / 4][row + lane() % 16][(2 * n % 8 + lane() / 16) ^ lane() % 8]);
  }
};

}  // namespace ft::detail::gpu::hopper
