#pragma once

#include "flashtape/core/kernel.h"

namespace ft::detail {

// Angles are taken in f64: in f32, one at position 100,000 would be off by a hundredth.
template <class R>
struct RotaryTable {
  int64_t half;
  double theta;
  double factor, original_context, slow_turns, fast_turns;  // as in RopeScaling
  const int32_t* positions;
  R* table;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / half, i = index % half;
    const double frequency = std::pow(theta, -double(i) / double(half));
    const double turns = original_context * frequency / 6.283185307179586;
    const double unscaled = math::min(1.0, math::max(0.0, (turns - slow_turns) / (fast_turns - slow_turns)));
    const double angle = positions[row] * frequency * (unscaled + (1 - unscaled) / factor);
    table[2 * row * half + i] = R(std::cos(angle));
    table[(2 * row + 1) * half + i] = R(std::sin(angle));
  }
};

// An item is V neighbouring pairs of one head. `direction` is -1 to turn back.
template <class T, int V>
struct RotatePairs {
  using R = Real<T>;
  int heads, turned, half;
  int64_t table_rows;
  R direction;
  const T* x;
  const R* table;
  T* y;

  FT_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t head = item / (half / V), token = head / heads;
    const int64_t i = item % (half / V) * V, at = 2 * half * head + i;
    Pack<T, V> first = load<V>(x + at), second = load<V>(x + at + half);
    if (head - token * heads < turned) {
      const R* row = table + token % table_rows * 2 * half + i;
      const Pack<R, V> cosine = load<V>(row), sine = load<V>(row + half);
      for (int j = 0; j < V; ++j) {
        const R a = widen(first.at[j]), b = widen(second.at[j]), s = direction * sine.at[j];
        first.at[j] = narrow<T>(a * cosine.at[j] - b * s);
        second.at[j] = narrow<T>(b * cosine.at[j] + a * s);
      }
    }
    store(y + at, first);
    store(y + at + half, second);
  }
};

template <class T>
using RotateOne = RotatePairs<T, 1>;
template <class T>
using RotateEight = RotatePairs<T, 8>;

}  // namespace ft::detail
