#pragma once

#include "flashtape/core/map.h"
#include "flashtape/core/rows.h"
#include "flashtape/ops/softmax/band.h"

namespace ft::detail {

// The maximum m of a row's kept elements (0 if that is -infinity), and the sum l of exp(x - m) over them.
template <class R>
struct RowStatistics {
  R m, l;
};

template <class Row, class T, class R = Real<T>>
FT_HOST_DEVICE R row_maximum(const Row& row, const T* x, Range kept) {
  const R most = row.max([=](int j, R value) { return kept.contains(j) ? value : -kInfinity<R>; }, x);
  return most == -kInfinity<R> ? 0 : most;
}

template <class Row, class T, class R = Real<T>>
FT_HOST_DEVICE RowStatistics<R> row_statistics(const Row& row, const T* x, Range kept) {
  const R m = row_maximum(row, x, kept);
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
    const R m = row_maximum(row, x + at, kept);
    const auto weight = [=](int j, R value) {
      return math::exp(kept.contains(j) ? value - m : -kInfinity<R>);
    };
    const auto scale_of = [](R l) { return l == 0 ? 0 : 1 / l; };
    if constexpr (Row::kStoresBetweenPasses) {
      row.map(y + at, weight, x + at);
      const R scale = scale_of(row.sum([](int, R value) { return value; }, y + at));
      row.map(
          y + at, [=](int, R value) { return value * scale; }, y + at);
    } else {
      const R scale = scale_of(row.sum(weight, x + at));
      row.map(
          y + at, [=](int j, R value) { return weight(j, value) * scale; }, x + at);
    }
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

template <class T>
struct LogSoftmaxForward {
  using Element = T;
  using R = Real<T>;
  const T* x;
  T* y;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const RowStatistics<R> stats = row_statistics(row, x + at, {0, row.width});
    const R log_l = std::log(stats.l);
    row.map(
        y + at, [=](int, R value) { return value - stats.m - log_l; }, x + at);
  }
};

// dx = dy - exp(y) sum(dy).
template <class T>
struct LogSoftmaxBackward {
  using Element = T;
  using R = Real<T>;
  const T *y, *dy;
  T* dx;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const R total = row.sum([](int, R d) { return d; }, dy + at);
    row.map(
        dx + at, [=](int, R log_p, R d) { return d - math::exp(log_p) * total; }, y + at, dy + at);
  }
};

// The rest is for any dimension and any strides, as a reduction and then an elementwise formula.

// Combines pairs of m and l, as the online softmax does.
struct MergeStatistics {
  template <class R, size_t M>
  FT_HOST_DEVICE static Values<R, 2> none() {
    return {{-kInfinity<R>, 0}};
  }

  template <class R>
  FT_HOST_DEVICE static Values<R, 2> combine(Values<R, 2> a, Values<R, 2> b) {
    const R factor = math::exp(a.at[0] == b.at[0] ? 0 : -math::abs(a.at[0] - b.at[0]));
    const bool keeps_a = a.at[0] > b.at[0];
    return {{keeps_a ? a.at[0] : b.at[0], keeps_a ? a.at[1] + b.at[1] * factor : b.at[1] + a.at[1] * factor}};
  }

  static Loops of_partials();
};

// The m and l of a single element, or else those of a partial result.
struct AsStatistics {
  template <class R>
  FT_HOST_DEVICE Values<R, 2> operator()(R m, R l = 1) const {
    return {{m, l}};
  }
};

struct ScaledExponential {
  template <class R>
  FT_HOST_DEVICE R operator()(R x, R m, R factor) const {
    return math::exp(m == -kInfinity<R> ? m : x - m) * factor;
  }
};

struct LogProbability {
  template <class R>
  FT_HOST_DEVICE R operator()(R x, R m, R log_l) const {
    return x - m - log_l;
  }
};

// `total` is the sum of dy y, or for the logarithm, that of dy.
template <bool kLog>
struct SoftmaxGradient {
  template <class R>
  FT_HOST_DEVICE R operator()(R y, R dy, R total) const {
    return kLog ? dy - math::exp(y) * total : y * (dy - total);
  }
};

}  // namespace ft::detail
