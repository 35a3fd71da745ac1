// A warp's block of a 16-bit bias, on its way through shared memory. Read from global memory in an
// accumulator's layout, it would take eight times the requests.
#pragma once

#include "flashtape/ops/attention/rules/rules.cuh"

namespace ft::detail::gpu::hopper {

// kQueries x kKeys, which is 16 x 128 for a fragment of S, or 64 x 16 for part of one of S^T.
template <int kQueries, int kKeys>
class StagedBias {
  static constexpr int kChunks = kKeys / 8;  // of 16 bytes, in a row

 public:
  __device__ explicit StagedBias(void* memory) : start_(shared_address(memory)) {}

  // Starts the copy. What lies outside `scores` becomes zeros.
  __device__ void start(const Plane& bias, const BandedMatrix& scores, int query, int key) const {
    constexpr int kRowsAtOnce = 32 / kChunks;
    const int row = lane() / kChunks, chunk = lane() % kChunks;
    const int bytes = max(0, min(16, 2 * (scores.columns - key - 8 * chunk)));
    const uint16_t* from = &bias.at<uint16_t>(query + row, 0) + key + 8 * chunk;
    __syncwarp();
    unrolled<kQueries / kRowsAtOnce>([&](int i) {
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row + i * kRowsAtOnce, chunk)),
          "l"(from), "r"(row + i * kRowsAtOnce < scores.rows - query ? bytes : 0)
          : "memory");
      from += kRowsAtOnce * bias.query;
    });
  }

  // s = s * scale + bias, in the fragment's columns from `first` on.
  template <class T, int N>
  __device__ void add_to(Accumulator<16, N>& s, int first, float scale) const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    unrolled<kQueries * kKeys / 256>([&](int n) {
      uint32_t pairs[4];
      if constexpr (kQueries == 16) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(address(lane() % 16, 2 * n + lane() / 16))
                     : "memory");
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(address(16 * n + lane() / 16 * 8 + lane() % 8, lane() / 8 % 2))
                     : "memory");
      }
      unrolled<8>([&](int i) {
        float& x = s.at(i / 2 % 2, first + 16 * n + i / 4 * 8 + i % 2);
        x = fmaf(x, scale, widen(T{uint16_t(pairs[i / 2] >> i % 2 * 16)}));
      });
    });
  }

 private:
  // Chunks are permuted so that 8 rows of a column lie in different banks.
  __device__ uint32_t address(int row, int chunk) const {
    return start_ + 16 * (row * kChunks + (chunk ^ (kChunks == 2 ? row >> 2 & 1 : row & 7)));
  }

  uint32_t start_;
};

}  // namespace ft::detail::gpu::hopper
