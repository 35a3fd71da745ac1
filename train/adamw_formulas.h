#pragma once

#include "flashtape/ops/reduce/sum.h"

namespace ft::detail {

template <class T>
struct SquareTerm {
  using Element = T;
  static constexpr int kInputs = 1;
  const T* in[kInputs];

  FT_HOST_DEVICE Real<T> operator()(int64_t /*row*/, Real<T> x, Real<T> /*same*/) const { return x * x; }
};

// T is the type of the values that ops read.
template <class T>
struct AdamWUpdate {
  using R = Real<T>;
  R step_size;            // the learning rate, with the mean's bias correction
  R variance_correction;  // 1 / (1 - beta2^t)
  R beta1, beta2, epsilon, clip;
  R decay;  // what is left of a matrix weight
  int64_t matrix_elements;
  const R *squared_norm, *grad;
  R *master, *mean, *variance;
  T* value;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const R norm = std::sqrt(*squared_norm);
    const bool finite = norm < kInfinity<R>;
    const R g = grad[i] * math::min(R{1}, clip / (norm + R(1e-6)));
    const R m = beta1 * mean[i] + (1 - beta1) * g;
    const R v = beta2 * variance[i] + (1 - beta2) * g * g;
    const R w = master[i] * (i < matrix_elements ? decay : 1) -
                step_size * m / (std::sqrt(v * variance_correction) + epsilon);
    if (!finite) return;
    mean[i] = m;
    variance[i] = v;
    master[i] = w;
    if constexpr (!std::is_same_v<T, R>) value[i] = narrow<T>(w);
  }
};

}  // namespace ft::detail
