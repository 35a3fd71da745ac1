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

// The same on Hopper, with GELU's gradient as the product of dense dy [M, K] and weight [K, N].
struct GeluProduct {
  static constexpr int kSide = 128;  // of a tile
  Tensor dy, weight, z, dz;
  Tensor sums;                // f32 [4 for each tile of rows, N]: parts of the sums down dz's columns
  bool relu_squared = false;  // takes that function's slope instead

  void cuda() const;
};

}  // namespace ft::detail
