// The CPU kernel's vocabulary: packed tiles, and one register-blocked product. It is written with the
// compiler's vector types, so one source serves AVX-512, AVX2, SSE and NEON.
#pragma once

#include <cstring>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "flashtape/ops/attention/problem.h"

namespace ft::detail::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
constexpr int kBlockRows = 8;  // x 2 vectors of accumulators
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
constexpr int kBlockRows = 6;
#else
constexpr int kVectorBytes = 16;
constexpr int kBlockRows = 6;
#endif

template <class R>
using Vector [[gnu::vector_size(kVectorBytes), gnu::may_alias]] = R;

// The columns that the product computes at a time: two vectors.
template <class R>
constexpr int kPanel = 2 * kVectorBytes / sizeof(R);

// Rows of a workspace. Those that are read as vectors are aligned, and whole panels long.
template <class R>
struct Tile {
  R* data;
  int64_t stride;

  R* operator[](int64_t row) const { return data + row * stride; }
  Tile from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// The left operand of a product, whose elements are read one at a time and so may have any strides.
template <class R>
struct Scalars {
  const R* data;
  int64_t row, step;
};

template <class R>
Scalars<R> as_is(Tile<R> tile) {
  return {tile.data, tile.stride, 1};
}

template <class R>
Scalars<R> transposed(Tile<R> tile) {
  return {tile.data, 1, tile.stride};
}

// kRows x one panel of c stays in registers while a and b stream past.
template <bool kAdd, int kRows, class R>
[[gnu::always_inline]] inline void multiply_rows(Tile<R> c, Scalars<R> a, Tile<R> b, int rows, int depth) {
  for (; rows >= kRows; rows -= kRows, c = c.from(kRows), a.data += kRows * a.row) {
    Vector<R> sums[kRows][2] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; ++k) {
      const auto* pair = reinterpret_cast<const Vector<R>*>(b[k]);
      for (int r = 0; r < kRows; ++r) {
        const R x = a.data[r * a.row + k * a.step];
        sums[r][0] += x * pair[0];
        sums[r][1] += x * pair[1];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      auto* pair = reinterpret_cast<Vector<R>*>(c[r]);
      pair[0] = kAdd ? pair[0] + sums[r][0] : sums[r][0];
      pair[1] = kAdd ? pair[1] + sums[r][1] : sums[r][1];
    }
  }
  if constexpr (kRows > 1) multiply_rows<kAdd, (kRows > 4 ? 4 : kRows / 2)>(c, a, b, rows, depth);
}

// c [rows, panel] = (or +=) a [rows, depth] b [depth, panel]. Each sum runs in the order of its depth.
template <bool kAdd, class R>
[[gnu::noinline]] void multiply(Tile<R> c, Scalars<R> a, Tile<R> b, int rows, int depth) {
  multiply_rows<kAdd, kBlockRows>(c, a, b, rows, depth);
}

// One head of one sequence in a caller's tensor, of stored type T.
template <class T>
class HeadRows {
  using R = Real<T>;

 public:
  HeadRows(const Strided& x, int sequence, int first_row, int head, int dim)
      : data_(x.at<T>(sequence, first_row, head)), row_(x.row), column_(x.column), dim_(dim) {}

  // to[i][d] = x[first + i][d], with zeros from the head size to the end of the panel.
  void pack(Tile<R> to, int first, int count) const {
    for (int i = 0; i < count; ++i) {
      const T* from = data_ + (first + i) * row_;
      R* __restrict out = to[i];
      if (column_ == 1) {
#pragma omp simd
        for (int d = 0; d < dim_; ++d) out[d] = widen(from[d]);
      } else {
        for (int d = 0; d < dim_; ++d) out[d] = widen(from[d * column_]);
      }
      for (int d = dim_; d % kPanel<R> != 0; ++d) out[d] = 0;
    }
  }

  // to[d][i] = scale * x[first + i][d], with zeros from `count` to the end of the panel.
  void pack_transposed(Tile<R> to, int first, int count, R scale = 1) const {
    constexpr int kRows = 8;  // gathered into one vector store
    int i = 0;
    const auto gather = [&]<int kCount>() {
      for (; i + kCount <= count; i += kCount) {
        const T* from = data_ + (first + i) * row_;
        for (int d = 0; d < dim_; ++d) {
          R column[kCount];
          for (int r = 0; r < kCount; ++r) column[r] = widen(from[r * row_ + d * column_]) * scale;
          std::memcpy(to[d] + i, column, sizeof(column));
        }
      }
    };
    gather.template operator()<kRows>();
    gather.template operator()<1>();
    for (int d = 0; d < dim_; ++d) std::fill(to[d] + count, to[d] + round_up(count, kPanel<R>), R{0});
  }

  // x[row][d] = value(d). Outputs are contiguous along d.
  template <class F>
  void write(int row, F value) const {
    T* __restrict out = data_ + row * row_;
    for (int d = 0; d < dim_; ++d) out[d] = narrow<T>(value(d));
  }

 private:
  T* data_;
  int64_t row_, column_;
  int dim_;
};

// Tiny probabilities make denormal products, which x86 handles a hundred times slower.
class FlushDenormals {
#ifdef __SSE__
 public:
  FlushDenormals() { _mm_setcsr(before_ | 0x8040); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
#endif
};

}  // namespace ft::detail::cpu
