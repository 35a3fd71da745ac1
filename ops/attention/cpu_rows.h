// How the CPU kernel reads and writes a caller's tensors.
#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/matmul/cpu_tile.h"

namespace ft::detail::cpu {

// One head of one sequence in a caller's tensor, of stored type T.
template <class T>
class HeadRows {
  using R = Real<T>;

 public:
  HeadRows(const Strided& x, int sequence, int first_row, int head, int dim)
      : data_(x.at<T>(sequence, first_row, head)), row_(x.row), column_(x.column), dim_(dim) {}

  // to[i][d] = x[first + i][d].
  void pack(Tile<R> to, int first, int count) const { cpu::pack(to, rows_from(first), count, dim_); }

  // to[d][i] = scale * x[first + i][d].
  void pack_transposed(Tile<R> to, int first, int count, R scale = 1) const {
    cpu::pack(to, rows_from(first).transposed(), dim_, count, scale);
  }

  // x[first + i][d] = scale * from(i, d). Outputs are contiguous along d.
  void write(int first, int count, Scalars<R> from, R scale = 1) const {
    copy(Tile<T>{data_, row_}.from(first), from, count, dim_, scale);
  }

 private:
  Scalars<T> rows_from(int first) const { return Scalars<T>{data_, row_, column_}.from(first); }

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
