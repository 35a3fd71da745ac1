#pragma once

#include <cstdint>

#include "flashtape/autograd/var.h"

namespace ft {

// The elements (i, j) of a matrix with lower <= j - i <= upper. {.upper = 0} is the lower triangle.
// Causal masks, in either alignment, and sliding windows are all bands.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 40;
  int64_t lower = -kUnbounded;
  int64_t upper = kUnbounded;
};

// Along the last dimension. Elements outside the band of the last two dimensions count as -infinity, and a
// row that has nothing else gives zeros. Saves its output.
Var softmax(const Var& x, const Band& band = {});

}  // namespace ft
