#pragma once

#include <concepts>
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

namespace detail {
Var softmax_along(const Var& x, int dim);
}

// Along any dimension, as in softmax(x, -1). Write no braces: {-1} is a Band, and a template keeps it one.
template <std::integral Int>
Var softmax(const Var& x, Int dim) {
  return detail::softmax_along(x, static_cast<int>(dim));
}

// log(softmax(x, dim)), which stays finite where that probability underflows. Saves its output.
Var log_softmax(const Var& x, int dim);
// log(sum(exp(x), dim)), without overflow. The dimension is dropped unless `keep_dim`. Saves x.
Var logsumexp(const Var& x, int dim, bool keep_dim = false);

}  // namespace ft
