// Softmax, with an optional causal or sliding-window mask, and log_softmax and logsumexp.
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

// Softmax along the last dimension. The band masks the last two dimensions: elements outside it count as
// -infinity, and a row that has only -infinity gives zeros. Saves its output.
Var softmax(const Var& x, const Band& band = {});

namespace detail {
Var softmax_along(const Var& x, int dim);
}

// Softmax along any dimension, as in softmax(x, -1). Do not put the dimension in braces: {-1} is a Band, and
// this overload is a template so that braces always select the one above.
template <std::integral Int>
Var softmax(const Var& x, Int dim) {
  return detail::softmax_along(x, static_cast<int>(dim));
}

// log(softmax(x, dim)), which stays finite where that probability underflows. Saves its output.
Var log_softmax(const Var& x, int dim);
// log(sum(exp(x), dim)), without overflow. The dimension is dropped unless `keep_dim`. Saves x, and two
// statistics for each result.
Var logsumexp(const Var& x, int dim, bool keep_dim = false);

}  // namespace ft
