#pragma once

#include "flashtape/core/rows.h"

namespace ft::detail {

template <class R>
struct ClearRows {
  using Element = R;
  static constexpr bool kTakesFlags = true;
  R* x;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    row.map(x + row.index * row.width, [](int) { return R{0}; });
  }
};

struct MarkRows {
  const int32_t* ids;
  int64_t rows;
  int32_t* is_used;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (0 <= ids[i] && ids[i] < rows) is_used[ids[i]] = 1;
  }
};

// dtable[ids[i]] += dy[i], on the GPU. Unlike add_along, it stays fast where a few ids are most of the batch.
struct ScatterRows {
  Tensor ids;     // [N]
  Tensor dy;      // [N, C], dense
  Tensor dtable;  // [V, C], in dy's accumulator type
  Tensor spans;   // the GPU's workspace in deterministic mode: i32 [V, 2]

  void cuda() const;
};

}  // namespace ft::detail
