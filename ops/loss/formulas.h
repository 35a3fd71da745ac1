#pragma once

#include "flashtape/core/index_fault.h"
#include "flashtape/ops/map/builtin.h"
#include "flashtape/ops/softmax/formulas.h"

namespace ft::detail {

// softmax - one hot, or zeros for a row that does not count.
template <class Row, class T, class R>
FT_HOST_DEVICE void logit_gradients(const Row& row, const T* x, T* dx, int target, int classes, R log_sum,
                                    R scale) {
  const int scored = target >= 0 ? classes : 0;
  const auto grad = [=](int j, R logit) {
    const R d = (math::exp(logit - log_sum) - (j == target ? R{1} : R{0})) * scale;
    return j < scored ? d : 0;
  };
  row.map(dx, grad, x);
}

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
  T* dlogits;   // null; or the logits, to overwrite with the gradient of the summed loss

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const T* x = logits + row.index * row.width;
    const int32_t target = targets[row.index];
    const bool counts = target >= 0 && is_class(target);
    const R chosen = counts && row.leader() ? widen(x[target]) : 0;
    const RowStatistics<R> stats = row_statistics(row, x, {0, classes});
    const R log_sum = stats.m + std::log(stats.l);
    if (row.leader()) {
      log_sums[row.index] = log_sum;
      store(terms + 2 * row.index,
            counts ? Pack<R, 2>{stats.m - chosen + std::log(stats.l), 1} : Pack<R, 2>{});
    }
    if (dlogits != nullptr)
      logit_gradients(row, x, dlogits + row.index * row.width, target, classes, log_sum, R{1});
  }
};

// The same for the logits cap * tanh(x / cap). These are bounded, so the sum of exponentials needs no
// maximum.
template <class T>
struct CappedCrossEntropyForward {
  using Element = T;
  using R = Real<T>;
  static constexpr double kLargestCap = 30;  // so that f32 holds each exponential, and any sum of them
  CrossEntropyForward<T> plain;
  R cap;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const T* x = plain.logits + row.index * row.width;
    const int32_t target = plain.targets[row.index];
    const bool counts = target >= 0 && plain.is_class(target);
    const R c = cap;
    const auto squash = [inverse = 1 / cap](R logit) { return math::tanh<sizeof(T) != 2>(logit * inverse); };
    const R chosen = counts && row.leader() ? c * squash(widen(x[target])) : 0;
    const int classes = plain.classes, scored = counts ? classes : 0;
    const R log_sum =
        std::log(row.sum([=](int j, R logit) { return j < classes ? math::exp(c * squash(logit)) : 0; }, x));
    if (row.leader())
      store(plain.terms + 2 * row.index, counts ? Pack<R, 2>{log_sum - chosen, 1} : Pack<R, 2>{});
    if (plain.dlogits == nullptr) return;
    const auto grad = [=](int j, R logit) {
      const R t = squash(logit), d = (math::exp(c * t - log_sum) - (j == target ? R{1} : R{0})) * (1 - t * t);
      return j < scored ? d : 0;
    };
    row.map(plain.dlogits + row.index * row.width, grad, x);
  }
};

// dlogits = (softmax - one hot) * the gradient of the row's loss.
template <class T>
struct CrossEntropyBackward {
  using Element = T;
  using R = Real<T>;
  int classes;
  const T* logits;
  const int32_t* targets;
  const R *log_sums, *dlosses;
  int64_t dloss_stride;  // 0 if all rows share one
  T* dlogits;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    logit_gradients(row, logits + at, dlogits + at, targets[row.index], classes, log_sums[row.index],
                    dlosses[row.index * dloss_stride]);
  }
};

// Looks each target up in a table. A negative target stays negative.
struct RenumberTargets {
  IndexCheck is_class;
  const int32_t *targets, *table;
  int32_t* out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    out[i] = targets[i] >= 0 && is_class(targets[i]) ? table[targets[i]] : -1;
  }
};

struct SquaredError {
  Number weight;

  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return weight.as<R>() * (a - b) * (a - b);
  }
  template <size_t K, class R>
  FT_HOST_DEVICE R gradient(R d, R a, R b) const {
    return 2 * weight.as<R>() * d * (K == 0 ? a - b : b - a);
  }
};

struct AtLeastOne {
  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return math::max(x, R{1});
  }
};

// to = (or +=) from * factor * the row's factor, where either may be null. `to` may be `from`.
template <class T>
struct ScaleRows {
  using Element = T;
  using R = Real<T>;
  const R *factor, *row_factors;
  const T* from;
  bool accumulate;
  T* to;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const R by = (factor != nullptr ? *factor : 1) * (row_factors != nullptr ? row_factors[row.index] : 1);
    if (accumulate) {
      row.map(
          to + at, [by](int, R value, R before) { return before + value * by; }, from + at, to + at);
    } else {
      row.map(
          to + at, [by](int, R value) { return value * by; }, from + at);
    }
  }
};

}  // namespace ft::detail
