// The workspace of a tensor-core backward. Host code sizes it, so that a dry run books it with no GPU.
#pragma once

#include <bit>

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

// The rows of a workspace in which every head of every sequence starts a tile, and fills its last one.
class PaddedRows {
 public:
  // `rows` is the sequence length, or the total of packed sequences.
  PaddedRows(const Problem& p, int heads, int rows, int tile)
      : heads_(heads),
        tile_(tile),
        a_head_(p.packed() ? (int64_t{rows} / tile + p.batch) * tile : round_up(rows, tile)),
        size_((p.packed() ? 1 : p.batch) * a_head_ * heads) {}

  FT_HOST_DEVICE int64_t size() const { return size_; }
  FT_HOST_DEVICE int tile() const { return tile_; }

  // `start` is the sequence's first query or key.
  FT_HOST_DEVICE int64_t first_row(const Problem& p, int sequence, int start, int head) const {
    return p.packed() ? head * a_head_ + (start & -tile_) + int64_t{sequence} * tile_
                      : (int64_t{sequence} * heads_ + head) * a_head_;
  }
  FT_HOST_DEVICE int64_t first_row(const Problem& p, const Sequence& s, int head) const {
    return first_row(p, s.index, s.first_query, head);
  }

 private:
  int heads_, tile_;  // the tile is a power of two
  int64_t a_head_, size_;
};

// flash2 has kernels for plain scores, and general ones for dropout, every rule and the largest head sizes.
inline bool needs_general_flash2(const Problem& p) {
  return !p.plain_scores() || p.rules.has_pattern || p.dropout.threshold > 0 || p.dim > 128;
}

struct BackwardMemory {
  explicit BackwardMemory(const Problem& p)
      : padded_dim(std::max<int>(p.backend == Backend::flash2 && !needs_general_flash2(p) ? 32 : 64,
                                 std::bit_ceil<unsigned>(p.dim))),
        layout(p, p.heads, p.query_rows, query_tile(p.backend, padded_dim)),
        terms(Tensor::empty({layout.size(), 3}, DType::f32, p.device)),
        dq(Tensor::empty({has_dq_kernel(p) ? 0 : layout.size(), padded_dim}, DType::f32, p.device)),
        turns(Tensor::empty({layout.size() / 32}, DType::i32, p.device)) {}

  // Such a kernel keeps its sums in registers.
  static bool has_dq_kernel(const Problem& p) { return p.backend == Backend::flash3 && p.dim > 128; }

  static constexpr int query_tile(Backend backend, int padded_dim) {
    if (backend == Backend::flash2) return padded_dim < 256 ? 64 : 32;
    return padded_dim == 64 ? 128 : 64;
  }

  int padded_dim;     // the kernel's head size
  PaddedRows layout;  // in its tiles of queries
  Tensor terms, dq, turns;
};

}  // namespace ft::detail
