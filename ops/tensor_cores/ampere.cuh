// Ampere's vocabulary: tiles in shared memory that cp.async fills, and mma.sync products that read them
// through ldmatrix.
#pragma once

#include "flashtape/ops/tensor_cores/fragment.cuh"

namespace ft::detail::gpu::ampere {

// Starts a copy to shared memory; if not `valid`, of zeros.
__device__ inline void copy_16_bytes(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0));
}

// After this, every copy that the block has started has landed, and every warp has finished its reads.
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// The same for the copies that were started before the last end_copy_group().
__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;"); }
__device__ inline void await_earlier_copy_groups() {
  end_copy_group();
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  __syncthreads();
}

// await_copies for a warp that has tiles of its own.
__device__ inline void await_copies_of_warp() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// The 16-byte chunks of a tile's row are permuted, so that 8 rows of a column lie in different banks. This is
// what the offset of a chunk in its row is XORed with.
template <int kRowBytes>
__device__ int swizzle(int row) {
  return 16 * (kRowBytes >= 128 ? row % 8 : row % 8 / 2);
}

// Part of a tile as a matrix, or as its transpose, from which a product takes 16 x 16 blocks.
template <int kRowBytes, bool kTransposed>
struct View {
  uint32_t corner;  // a shared address, before the swizzle

  __device__ View<kRowBytes, !kTransposed> t() const { return {corner}; }

  // ldmatrix reads four 8 x 8 quarters, and each lane points at one stored row of one of them.
  __device__ void left(int m, int k, uint32_t (&out)[4]) const { read<kTransposed>(m, k, out); }
  __device__ void right(int k, int n, uint32_t (&out)[4]) const { read<!kTransposed>(k, n, out); }

 private:
  __device__ uint32_t address(int block_row, int block_column, int lower, int right) const {
    const int row = 8 * lower + lane() % 8;
    const uint32_t of_lane = (corner + row * kRowBytes + 16 * right) ^ swizzle<kRowBytes>(lane());
    return (of_lane ^ block_column % 4 * 32) + block_column / 4 * 128 + 16 * block_row * kRowBytes;
  }

  template <bool kFlip>
  __device__ void read(int row, int column, uint32_t (&out)[4]) const {
    const int lower = lane() / 8 % 2, right = lane() / 16;
    const uint32_t from =
        kTransposed ? address(column, row, right, lower) : address(row, column, lower, right);
    if constexpr (kFlip) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                   : "r"(from));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                   : "r"(from));
    }
  }
};

template <class T, int kRows, int kColumns>
struct alignas(128) Tile {
  static constexpr int kRowBytes = 2 * kColumns;
  static constexpr int kChunks = kColumns / 8;  // of 16 bytes, in a row
  char bytes[kRows][kRowBytes];

  // `row` is a multiple of 8, and `column` one of 64 or of the width that is read.
  __device__ View<kRowBytes, false> view(int row = 0, int column = 0) const {
    return {shared_address(&bytes[row][2 * column])};
  }

  // The kThreads threads along x start to copy `rows` x `columns` elements; the rest becomes zeros.
  template <int kThreads>
  __device__ void load(const T* from, int64_t stride, int rows, int columns) {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    const int row = threadIdx.x / kChunks;
    const int column = threadIdx.x % kChunks * 8;
    const int rows_left = column < columns ? rows - row : 0;
    const int offset = 2 * column ^ swizzle<kRowBytes>(row);
    from += row * stride + column;
    unrolled<kRows / kRowsAtOnce>([&](int i) {
      const int down = i * kRowsAtOnce;
      copy_16_bytes(&bytes[row + down][offset ^ swizzle<kRowBytes>(down)], from, down < rows_left);
      from += kRowsAtOnce * stride;
    });
  }

  template <int M, int N>
  __device__ void put(Operand<M, N> x, int row, int column) {
    const int offset = 2 * (column + lane_column()) ^ swizzle<kRowBytes>(lane_row());
    unrolled<M / 8>([&](int r) {
      char* to = bytes[row + 8 * r + lane_row()];
      unrolled<N / 8>([&](int n) { *reinterpret_cast<uint32_t*>(to + (offset ^ 16 * n)) = x.pair(r, n); });
    });
  }
};

template <class T>
__device__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FT_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    FT_MMA("bf16");
  } else {
    FT_MMA("f16");
  }
#undef FT_MMA
}

// c [M, N] += a [M, K] b [K, N], by one warp. `a` is a View or an Operand, and `b` a View.
template <class T, int K, int M, int N, class Left, class Right>
__device__ void multiply(Accumulator<M, N>& c, const Left& a, const Right& b) {
  unrolled<K / 16>([&](int k) {
    uint32_t left[M / 16][4];
    unrolled<M / 16>([&](int m) { a.left(m, k, left[m]); });
    unrolled<N / 16>([&](int n) {
      uint32_t right[4];
      b.right(k, n, right);
      unrolled<M / 16>([&](int m) {
        mma<T>(c.block[m][2 * n], left[m], right[0], right[1]);
        mma<T>(c.block[m][2 * n + 1], left[m], right[2], right[3]);
      });
    });
  });
}

}  // namespace ft::detail::gpu::ampere
