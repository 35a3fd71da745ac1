#pragma once

#include "flashtape/core/rows.h"
#include "flashtape/ops/softmax/band.h"

namespace ft::detail {

// The maximum m of a row's kept elements (0 if that is -infinity), and the sum l of exp(x - m) over them.
template <class R>
struct RowStatistics {
  R m, l;
};

template <class Row, class T, class R = Real<T>>
FT_HOST_DEVICE RowStatistics<R> row_statistics(const Row& row, const T* x, Range kept) {
  const R most = row.max([=](int j, R value) { return kept.contains(j) ? value : -kInfinity<R>; }, x);
  const R m = most == -kInfinity<R> ? 0 : most;
  return {
      m, row.sum([=](int j, R value) { return math::exp(kept.contains(j) ? value - m : -kInfinity<R>); }, x)};
}

template <class T>
struct SoftmaxForward {
  using Element = T;
  using R = Real<T>;
  BandedMatrix matrix;
  const T* x;
  T* y;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const Range kept = matrix.columns_of(static_cast<int>(row.index % matrix.rows));
    const RowStatistics<R> stats = row_statistics(row, x + at, kept);
    const R scale = stats.l == 0 ? 0 : 1 / stats.l;
    const auto p = [=](int j, R value) {
      return math::exp(kept.contains(j) ? value - stats.m : -kInfinity<R>) * scale;
    };
    row.map(y + at, p, x + at);
  }
};

// dx = y (dy - sum(dy y)).
template <class T>
struct SoftmaxBackward {
  using Element = T;
  using R = Real<T>;
  const T *y, *dy;
  T* dx;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const R delta = row.sum([](int, R p, R dp) { return p * dp; }, y + at, dy + at);
    row.map(
        dx + at, [=](int, R p, R dp) { return p * (dp - delta); }, y + at, dy + at);
  }
};

}  // namespace ft::detail
