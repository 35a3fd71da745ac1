#pragma once

#include "flashtape/ops/activation/formulas.h"

namespace ft::detail {

// A term for sum_terms: dz, from z and dy. Its sums down the columns are the bias's gradient.
template <class T>
struct GeluGradient {
  using Element = T;
  static constexpr int kInputs = 2;
  const T* in[kInputs];
  T* stored;

  FT_HOST_DEVICE Real<T> operator()(int64_t /*row*/, Real<T> z, Real<T> dy) const {
    return Activation<Gelu>()(z, dy);
  }
};

}  // namespace ft::detail
