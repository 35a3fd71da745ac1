#pragma once

#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/attention/rules/cells.h"

namespace ft::detail::gpu {

// Orders the tiles of all heads. Heads go in groups whose streamed tensors fill a quarter of L2, and within a
// group rank 0 of every head comes first, then rank 1: kernels give low ranks their longest tiles, and a
// pattern's lines say which those are. A long tile that started late would outlast all the others. So the
// last group has enough work to keep the GPU busy for that long, and a pattern's outliers come before all
// groups.
class Schedule {
 public:
  struct Work {
    int sequence, head, rank;
  };

  Schedule(int batch, int heads, int tiles, int64_t bytes_a_head, const Lines& lines = {})
      : heads_(heads),
        tiles_(tiles),
        lines_(lines.per_sequence == tiles ? lines : Lines{.imbalance = lines.imbalance}) {
    const int64_t all_heads = int64_t{batch} * heads;
    require(all_heads * tiles <= INT_MAX, "attention: the call has more than 2^31 tiles");
    const int64_t fitting = int64_t(properties().l2_bytes) / 4 / std::max<int64_t>(bytes_a_head, 1);
    all_heads_ = unsigned(all_heads);
    together_ = unsigned(std::max<int64_t>(1, ceil_div(all_heads, ceil_div(all_heads + 1, fitting + 1))));
    const auto last =
        int64_t(std::ceil(lines_.imbalance * properties().multiprocessors / std::max(tiles, 1)));
    last_group_ = unsigned(std::max<int64_t>(0, all_heads - 1 - last)) / together_ * together_;
  }

  __host__ __device__ int size() const { return int(all_heads_ * tiles_); }
  __device__ int tiles() const { return int(tiles_); }

  __device__ Work operator[](unsigned index) const {
    unsigned first = 0, count = all_heads_, first_rank = 0;
    if (const unsigned outliers = lines_.outliers * all_heads_; index >= outliers) {
      index -= outliers, first_rank = lines_.outliers;
      first = min(index / (together_ * (tiles_ - first_rank)) * together_, last_group_);
      count = first == last_group_ ? all_heads_ - first : together_;
      index -= first * (tiles_ - first_rank);
    }
    const unsigned head = first + index % count;
    const int sequence = int(head / heads_), rank = int(first_rank + index / count);
    return {sequence, int(head % heads_),
            lines_.first == nullptr ? rank : lines_.first[sequence * lines_.batch + rank].rank};
  }

 private:
  unsigned heads_, tiles_, all_heads_, together_, last_group_;
  Lines lines_;
};

}  // namespace ft::detail::gpu
