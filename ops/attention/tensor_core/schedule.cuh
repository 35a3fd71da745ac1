#pragma once

#include "flashtape/core/gpu.cuh"

namespace ft::detail::gpu {

// Orders the tiles of all heads. Heads go in groups whose streamed tensors fill a quarter of L2, and within a
// group rank 0 of every head comes first, then rank 1: kernels give low ranks their longest tiles. A call of
// at most two waves is one group, since a long tile that started late would outlast all the others.
class Schedule {
 public:
  struct Work {
    int sequence, head, rank;
  };

  Schedule(int batch, int heads, int tiles, int64_t bytes_a_head) : heads_(heads), tiles_(tiles) {
    const int64_t all_heads = int64_t{batch} * heads;
    require(all_heads * tiles <= INT_MAX, "attention: the call has more than 2^31 tiles");
    const int64_t fitting = int64_t(properties().l2_bytes) / 4 / std::max<int64_t>(bytes_a_head, 1);
    all_heads_ = unsigned(all_heads);
    together_ = unsigned(std::max<int64_t>(1, ceil_div(all_heads, ceil_div(all_heads + 1, fitting + 1))));
    if (size() <= 2 * properties().multiprocessors) together_ = std::max(1U, all_heads_);
  }

  __host__ __device__ int size() const { return int(all_heads_ * tiles_); }
  __device__ int tiles() const { return int(tiles_); }

  __device__ Work operator[](unsigned index) const {
    const unsigned first = index / (together_ * tiles_) * together_;
    const unsigned within = index - first * tiles_;
    const unsigned count = min(together_, all_heads_ - first);
    const unsigned head = first + within % count;
    return {int(head / heads_), int(head % heads_), int(within / count)};
  }

 private:
  unsigned heads_, tiles_, all_heads_, together_;
};

}  // namespace ft::detail::gpu
