#pragma once

#include "flashtape/ops/reduce/sum.h"
#include "flashtape/train/optimizer/optimizer.h"

namespace ft::detail {

template <class T>
struct SquareTerm {
  using Element = T;
  static constexpr int kInputs = 1;
  const T* in[kInputs];

  FT_HOST_DEVICE Real<T> operator()(int64_t /*row*/, Real<T> x, Real<T> /*same*/) const { return x * x; }
};

// What all the elements of one step share.
template <class R>
struct StepFactors {
  R norm;      // of the gradients
  R clipping;  // what they are multiplied by
  R learning_rate;
  R step_size;            // the learning rate, with the mean's bias correction
  R variance_correction;  // 1 / (1 - beta2^t)
  R decay;                // what is left of a matrix weight
};

// One item.
template <class R>
struct StartStep {
  double clip, beta1, beta2, weight_decay;
  const R *squared_norm, *learning_rate;
  int32_t* steps;
  StepFactors<R>* factors;

  FT_HOST_DEVICE void operator()(int64_t /*only*/) const {
    const R norm = std::sqrt(*squared_norm);
    const double t = norm < kInfinity<R> ? ++*steps : 1;
    *factors = {norm,
                clip > 0 ? math::min(R{1}, R(clip) / (norm + R(1e-6))) : 1,
                *learning_rate,
                R(*learning_rate / (1 - std::pow(beta1, t))),
                R(1 / (1 - std::pow(beta2, t))),
                R(1 - *learning_rate * weight_decay)};
  }
};

// T is the type of the values that ops read.
template <class T>
struct AdamWUpdate {
  using R = Real<T>;
  R beta1, beta2, epsilon;
  int64_t matrix_elements;
  const StepFactors<R>* factors;
  const R* grad;
  R *master, *mean, *variance;
  T* value;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const StepFactors<R> f = *factors;
    const R g = grad[i] * f.clipping;
    const R m = beta1 * mean[i] + (1 - beta1) * g;
    const R v = beta2 * variance[i] + (1 - beta2) * g * g;
    const R w = master[i] * (i < matrix_elements ? f.decay : 1) -
                f.step_size * m / (std::sqrt(v * f.variance_correction) + epsilon);
    if (!(f.norm < kInfinity<R>)) return;
    mean[i] = m;
    variance[i] = v;
    master[i] = w;
    if constexpr (!std::is_same_v<T, R>) value[i] = narrow<T>(w);
  }
};

// Muon's momentum; and where that is heading, which is Nesterov's step.
template <class T>
struct MuonMomentum {
  using R = Real<T>;
  R momentum;
  const StepFactors<R>* factors;
  const R* grad;
  R* mean;
  T* direction;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const R g = grad[i] * factors->clipping, m = momentum * mean[i] + (1 - momentum) * g;
    direction[i] = narrow<T>(momentum * m + (1 - momentum) * g);
    if (factors->norm < kInfinity<R>) mean[i] = m;
  }
};

template <class T>
struct MuonUpdate {
  using R = Real<T>;
  R scale;
  const StepFactors<R>* factors;
  const T* direction;
  R* master;
  T* value;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (!(factors->norm < kInfinity<R>)) return;
    master[i] = master[i] * factors->decay - factors->learning_rate * scale * widen(direction[i]);
    if constexpr (!std::is_same_v<T, R>) value[i] = narrow<T>(master[i]);
  }
};

// Of one of the flat buffers: [1, 1, 1].
Tensor squared_norm(const Tensor& flat);

}  // namespace ft::detail
