// One layer of a KvCache, as kernels see it.
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

struct CachePages {
  void *k, *v;  // [pages, Hkv, page size, D], and the same with Dv
  const int32_t* block_table;
  int64_t table_width;
  int kv_heads, page_size, dim, value_dim;

  // Which row of k and of v has a token's head.
  FT_HOST_DEVICE int64_t row(int b, unsigned position, int head) const {
    const int64_t page = block_table[b * table_width + position / page_size];
    return (page * kv_heads + head) * page_size + position % page_size;
  }
  template <class T>
  FT_HOST_DEVICE T* key(int64_t row) const {
    return static_cast<T*>(k) + row * dim;
  }
  template <class T>
  FT_HOST_DEVICE T* value(int64_t row) const {
    return static_cast<T*>(v) + row * value_dim;
  }
};

// Moves the elements of k and v [B, T, Hkv, D] into their pages; or with no positions, sequence b's out.
template <class T>
struct MoveTokens {
  CachePages pages;
  Strided k, v;
  int tokens;
  const int32_t* positions;  // [B, T]
  int b;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int width = math::max(pages.dim, pages.value_dim);
    const int64_t line = index / width, token = line / pages.kv_heads;
    const int d = int(index % width), head = int(line % pages.kv_heads);
    const int batch = int(token / tokens), t = int(token % tokens);
    const int64_t row = positions ? pages.row(batch, positions[token], head) : pages.row(b, t, head);
    const auto move = [&](T* cached, const Strided& x) {
      if (d >= x.size) return;
      T& outside = x.at<T>(batch, t, head)[d * x.column];
      positions ? cached[d] = outside : outside = cached[d];
    };
    move(pages.key<T>(row), k);
    move(pages.value<T>(row), v);
  }
};

void move_tokens(const CachePages& pages, const Tensor& k, const Tensor& v, const int32_t* positions, int b);

}  // namespace ft::detail
