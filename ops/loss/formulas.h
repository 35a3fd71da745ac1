#pragma once

#include "flashtape/core/index_fault.h"
#include "flashtape/ops/softmax/formulas.h"

namespace ft::detail {

template <class T>
struct CrossEntropyForward {
  using Element = T;
  using R = Real<T>;
  int classes;
  IndexCheck is_class;
  const T* logits;
  const int32_t* targets;
  R* log_sums;  // [rows]
  R* terms;     // [rows, 2]: the row's loss, and 1 if it counts

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const T* x = logits + row.index * row.width;
    const RowStatistics<R> stats = row_statistics(row, x, {0, classes});
    if (!row.leader()) return;
    const int32_t target = targets[row.index];
    const bool counts = target >= 0 && is_class(target);
    log_sums[row.index] = stats.m + std::log(stats.l);
    terms[2 * row.index] = counts ? stats.m - widen(x[target]) + std::log(stats.l) : 0;
    terms[2 * row.index + 1] = counts ? 1 : 0;
  }
};

// dlogits = (softmax - one hot) * dloss / count.
template <class T>
struct CrossEntropyBackward {
  using Element = T;
  using R = Real<T>;
  int classes;
  const T* logits;
  const int32_t* targets;
  const R *log_sums, *count, *dloss;
  T* dlogits;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const int32_t target = targets[row.index];
    const int scored = target >= 0 ? classes : 0;
    const R log_sum = log_sums[row.index];
    const R scale = *dloss / *count;
    const auto grad = [=](int j, R x) {
      const R d = (math::exp(x - log_sum) - (j == target ? R{1} : R{0})) * scale;
      return j < scored ? d : 0;
    };
    row.map(dlogits + at, grad, logits + at);
  }
};

}  // namespace ft::detail
