// One layer of a KvCache, as kernels see it.
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

struct CachePages {
  void *k, *v;  // [pages, Hkv, page size, D]
  const int32_t* block_table;
  int64_t table_width;
  int kv_heads, page_size, dim;

  // Where a token's head starts in k and in v.
  FT_HOST_DEVICE int64_t offset(int b, unsigned position, int head) const {
    const int64_t page = block_table[b * table_width + position / page_size];
    return ((page * kv_heads + head) * page_size + position % page_size) * dim;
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
    const int64_t line = index / pages.dim, token = line / pages.kv_heads;
    const int d = int(index % pages.dim), head = int(line % pages.kv_heads);
    const int batch = int(token / tokens), t = int(token % tokens);
    const int64_t at =
        d + (positions ? pages.offset(batch, positions[token], head) : pages.offset(b, t, head));
    const auto move = [&](T& cached, const Strided& x) {
      T& outside = x.at<T>(batch, t, head)[d * x.column];
      positions ? cached = outside : outside = cached;
    };
    move(static_cast<T*>(pages.k)[at], k);
    move(static_cast<T*>(pages.v)[at], v);
  }
};

void move_tokens(const CachePages& pages, const Tensor& k, const Tensor& v, const int32_t* positions, int b);

}  // namespace ft::detail
