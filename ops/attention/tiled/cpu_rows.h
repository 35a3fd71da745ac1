// How the CPU kernel reads and writes a caller's tensors.
#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/matmul/cpu_tile.h"

namespace ft::detail::cpu {

// One head of one sequence in a caller's tensor. Only this class knows how the elements are stored, so the
// kernel is compiled for its arithmetic type R alone: float or double.
template <class R>
class HeadRows {
 public:
  HeadRows(const Strided& x, DType dtype, int sequence, int first_row, int head)
      : x_(x), dtype_(dtype), sequence_(sequence), first_row_(first_row), head_(head) {}

  // to[i][d] = x[first + i][d].
  void pack(Tile<R> to, int first, int count) const {
    with_row(first, [&]<class T>(T* row) {
      cpu::pack(to, Scalars<T>{row, x_.row, x_.column}, count, x_.size);
    });
  }

  // to[d][i] = scale * x[first + i][d].
  void pack_transposed(Tile<R> to, int first, int count, R scale = 1) const {
    with_row(first, [&]<class T>(T* row) {
      cpu::pack(to, Scalars<T>{row, x_.column, x_.row}, x_.size, count, scale);
    });
  }

  // x[first + i][d] = scale * from(i, d). Outputs are contiguous along d.
  void write(int first, int count, Scalars<R> from, R scale = 1) const {
    with_row(first, [&]<class T>(T* row) { copy(Tile<T>{row, x_.row}, from, count, x_.size, scale); });
  }

 private:
  // Calls f with a pointer, of the stored type, to a row's first element.
  template <class F>
  void with_row(int row, const F& f) const {
    dispatch_floating(dtype_, [&]<class T>() {
      if constexpr (std::is_same_v<Real<T>, R>) f(x_.at<T>(sequence_, first_row_ + row, head_));
    });
  }

  const Strided& x_;
  DType dtype_;
  int sequence_, first_row_, head_;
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
