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

// Where the tokens of k and v [B, T, Hkv, D] belong. With no positions, they are to be filled from the pages.
struct TokenPlaces {
  const int32_t* positions = nullptr;   // [B, T]
  const int32_t* table_rows = nullptr;  // [B, T]; by default, each token's b
  int gathered = 0;                     // the table's row to fill them from
};

// An item is `run` neighbouring elements of k and of v: 8 if all heads are aligned, and otherwise 1.
template <class T>
struct MoveTokens {
  CachePages pages;
  Strided k, v;
  int tokens, run;
  TokenPlaces places;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int runs = math::max(pages.dim, pages.value_dim) / run;
    const int64_t line = index / runs, token = line / pages.kv_heads;
    const int d = int(index % runs) * run, head = int(line % pages.kv_heads);
    const int batch = int(token / tokens), t = int(token % tokens);
    const bool stores = places.positions != nullptr;
    const int64_t row = stores ? pages.row(places.table_rows ? places.table_rows[token] : batch,
                                           places.positions[token], head)
                               : pages.row(places.gathered, t, head);
    const auto move = [&](T* cached, const Strided& x) {
      if (d >= x.size) return;
      T *outside = x.at<T>(batch, t, head) + d * x.column, *to = stores ? cached + d : outside;
      const T* from = stores ? outside : cached + d;
      run == 8 ? store(to, load<8>(from)) : void(*to = *from);
    };
    move(pages.key<T>(row), k);
    move(pages.value<T>(row), v);
  }
};

void move_tokens(const CachePages& pages, const Tensor& k, const Tensor& v, const TokenPlaces& places);

}  // namespace ft::detail
