// The optimiser's kernels. T is the type of the values that ops read, and R that of master copies and state.
#pragma once

#include "flashtape/core/rows.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/train/optimizer/rules.h"

namespace ft::detail {

struct Square {
  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return x * x;
  }
};

template <class R>
struct SquaresOfRows {
  using Element = R;
  static constexpr bool kTakesFlags = true;
  const R* x;
  R* sums;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const R sum = row.sum([](int, R value) { return value * value; }, x + row.index * row.width);
    if (row.leader()) sums[row.index] = sum;
  }
};

// from + share * (to - from).
struct Interpolate {
  double share;

  template <class R>
  FT_HOST_DEVICE R operator()(R from, R to) const {
    return from + static_cast<R>(share) * (to - from);
  }
};

// Of a part of the flat buffers: [1, 1, 1]. If that is a table, `used_rows` may say which rows to read.
Tensor squared_norm(const Tensor& flat, const Tensor& used_rows = {});

template <class R>
struct StepFactors {
  static constexpr int kCount = 3, kNorm = 0, kLearningRate = 2;  // as elements of a tensor
  R norm;                                                         // of the gradients
  R clipping;                                                     // what they are multiplied by
  R learning_rate;

  FT_HOST_DEVICE bool skips() const { return !(norm < kInfinity<R>); }
};

// One item.
template <class R>
struct StartStep {
  double clip;
  const R* squared_norm;
  int32_t *steps, *skipped_steps;
  StepFactors<R>* factors;

  FT_HOST_DEVICE void operator()(int64_t /*only*/) const {
    factors->norm = std::sqrt(*squared_norm);
    factors->clipping = clip > 0 ? math::min(R{1}, R(clip) / (factors->norm + R(1e-6))) : 1;
    ++*(factors->skips() ? skipped_steps : steps);
  }
};

// What all the elements of one span share in a step.
template <class R>
struct SpanFactors {
  StepFactors<R> step;
  R rate;                 // with AdamW's bias correction of the mean
  R variance_correction;  // AdamW's 1 / (1 - beta2^t)
  R decay;                // what is left of a weight
  R steps;                // counting this one
};

// One item. Rules with no bias correction leave the betas at 0.
template <class R>
struct StartSpan {
  double rate_scale, weight_decay, beta1, beta2;
  const StepFactors<R>* step;
  const int32_t* steps;
  SpanFactors<R>* factors;

  FT_HOST_DEVICE void operator()(int64_t /*only*/) const {
    const double rate = step->learning_rate * rate_scale, t = math::max(*steps, 1);
    *factors = {*step, R(rate / (1 - std::pow(beta1, t))), R(1 / (1 - std::pow(beta2, t))),
                R(1 - rate * weight_decay), R(t)};
  }
};

// A span as its rule's kernel sees it.
template <class T>
struct SpanView {
  using R = Real<T>;
  const SpanFactors<R>* factors;
  const R* grad;
  R* master;
  T* value;

  static SpanView of(const Span& span, const SpanFactors<R>* factors) {
    return {factors, span.grad.data<R>(), span.master.mutable_data<R>(), span.value.mutable_data<T>()};
  }

  FT_HOST_DEVICE void set_weight(int64_t i, R weight) const {
    master[i] = weight;
    if constexpr (!std::is_same_v<T, R>) value[i] = narrow<T>(weight);
  }
};

// Calls use<T>(view) after it has queued the kernel that works out the span's factors.
template <class Use>
void with_span_view(const Span& span, const StepScalars& step, double beta1, double beta2, const Use& use) {
  dispatch_floating(span.value.dtype(), [&]<class T>() {
    using R = Real<T>;
    const Tensor memory =
        Tensor::empty({sizeof(SpanFactors<R>) / sizeof(R)}, dtype_of<R>(), span.value.device());
    auto* factors = static_cast<SpanFactors<R>*>(memory.mutable_raw());
    const StartSpan<R> start{span.rate_scale,
                             span.weight_decay,
                             beta1,
                             beta2,
                             static_cast<const StepFactors<R>*>(step.factors.raw()),
                             step.steps.data<int32_t>(),
                             factors};
    run_as<T>(memory.device(), Each<StartSpan<R>>{1, start});
    use(SpanView<T>::of(span, factors));
  });
}

// A rule's formula is called with an element's index and its span's factors, unless the step is skipped.
template <class Formula>
struct UnlessSkipped {
  Formula formula;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const auto factors = *formula.span.factors;
    if (!factors.step.skips()) formula(i, factors);
  }
};

template <class T>
struct AdamWUpdate {
  using R = Real<T>;
  SpanView<T> span;
  R beta1, beta2, epsilon;
  R *mean, *variance;

  FT_HOST_DEVICE void operator()(int64_t i, const SpanFactors<R>& f) const {
    const R g = span.grad[i] * f.step.clipping;
    const R m = beta1 * mean[i] + (1 - beta1) * g;
    const R v = beta2 * variance[i] + (1 - beta2) * g * g;
    const R w = span.master[i] * f.decay - f.rate * m / (std::sqrt(v * f.variance_correction) + epsilon);
    mean[i] = m;
    variance[i] = v;
    span.set_weight(i, w);
  }
};

// Muon's momentum; and where that is heading, which is Nesterov's step.
template <class T>
struct MuonMomentum {
  using R = Real<T>;
  SpanView<T> span;
  R final_momentum, drop_at_start, share_of_a_step;  // the last is of the warm-up
  R* mean;
  T* direction;

  FT_HOST_DEVICE void operator()(int64_t i, const SpanFactors<R>& f) const {
    const R momentum = final_momentum - drop_at_start * math::max(1 - f.steps * share_of_a_step, R{0});
    const R g = span.grad[i] * f.step.clipping, m = momentum * mean[i] + (1 - momentum) * g;
    direction[i] = narrow<T>(momentum * m + (1 - momentum) * g);
    mean[i] = m;
  }
};

// An item is V neighbouring elements of one of a batch of matrices, each of which is brought to this `norm`.
template <class T, int V>
struct ScaleToNorm {
  using R = Real<T>;
  int64_t items_of_a_matrix;
  R norm;
  const R* squared_norms;
  T* x;

  FT_HOST_DEVICE void operator()(int64_t item) const {
    const R inverse = 1 / (std::sqrt(squared_norms[item / items_of_a_matrix]) + R(1e-20));
    Pack<T, V> pack = load<V>(x + item * V);
    for (int j = 0; j < V; ++j) pack.at[j] = narrow<T>(widen(pack.at[j]) * inverse * norm);
    store(x + item * V, pack);
  }
};

template <class T>
using ScaleOneToNorm = ScaleToNorm<T, 1>;
template <class T>
using ScaleEightToNorm = ScaleToNorm<T, 8>;

template <class T>
struct MuonUpdate {
  using R = Real<T>;
  SpanView<T> span;
  R scale;
  const T* direction;

  FT_HOST_DEVICE void operator()(int64_t i, const SpanFactors<R>& f) const {
    span.set_weight(i, span.master[i] * f.decay - f.rate * scale * widen(direction[i]));
  }
};

template <class T>
struct SgdUpdate {
  using R = Real<T>;
  SpanView<T> span;
  R momentum;
  bool nesterov;
  R* velocity;  // null with no momentum

  FT_HOST_DEVICE void operator()(int64_t i, const SpanFactors<R>& f) const {
    R direction = span.grad[i] * f.step.clipping;
    if (velocity != nullptr) {
      velocity[i] = momentum * velocity[i] + direction;
      direction = nesterov ? direction + momentum * velocity[i] : velocity[i];
    }
    span.set_weight(i, span.master[i] * f.decay - f.rate * direction);
  }
};

// An element's average starts at zero, so its first steps are the largest, as under Adagrad.
template <class T>
struct SparseRmsUpdate {
  using R = Real<T>;
  using Element = R;
  static constexpr bool kTakesFlags = true;
  SpanView<T> span;
  R beta, epsilon;
  R* variance;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const SpanFactors<R> f = *span.factors;
    if (f.step.skips()) return;
    const int64_t at = row.index * row.width;
    const auto next_variance = [f, beta = beta](int, R raw, R v) {
      const R g = raw * f.step.clipping;
      return g == 0 ? v : beta * v + (1 - beta) * g * g;
    };
    const auto next_weight = [f, epsilon = epsilon](int, R raw, R v, R w) {
      const R g = raw * f.step.clipping;
      const R moved = w * f.decay - f.rate * g / (std::sqrt(v * f.variance_correction) + epsilon);
      return g == 0 ? w : moved;
    };
    row.map(variance + at, next_variance, span.grad + at, variance + at);
    row.map(span.master + at, next_weight, span.grad + at, variance + at, span.master + at);
    if constexpr (!std::is_same_v<T, R>)
      row.map(
          span.value + at, [](int, R w) { return w; }, span.master + at);
  }
};

// Runs a rule's formula on each element of its span. The CPU reads the factors once, so that its loop
// vectorises.
template <template <class> class Formula, class T>
void for_each_weight(const Span& span, const Formula<T>& formula) {
  if (span.grad.device() == Device::cuda) {
    if constexpr (!std::is_same_v<T, double>)
      run(Device::cuda, Each<UnlessSkipped<Formula<T>>>{span.grad.numel(), {formula}});
  } else if (!dry_run() && !formula.span.factors->step.skips()) {
    const auto on_element = [formula, factors = *formula.span.factors](int64_t i) { formula(i, factors); };
    Each<decltype(on_element)>{span.grad.numel(), on_element}.cpu();
  }
}

}  // namespace ft::detail
