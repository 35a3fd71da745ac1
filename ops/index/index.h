// Ops that pick elements by i32 indices, or find those indices. Indices may be on either device. One that is
// out of range throws: at once on the CPU, and at the next read on the GPU. Sums are taken in an order that
// repeats.
#pragma once

#include <concepts>

#include "flashtape/autograd/var.h"

namespace ft {

// y is shaped like `index`, and for dim = 1, y[i][j][k] = x[i][index[i][j][k]][k]. The index has the rank of
// x, and in the other dimensions it is no larger.
Var gather(const Var& x, int dim, const Tensor& index);
// The slices of x along `dim` that `index` [N] names.
Var index_select(const Var& x, int dim, const Tensor& index);
// x, with the N slices of `source` along `dim` added to the slices that `index` [N] names.
Var index_add(const Var& x, int dim, const Tensor& index, const Var& source);

// In what follows, NaN counts as the largest value, and of equal values the one with the lowest index comes
// first and gets the gradient. The dimension can have at most 2^24 elements.
struct TopK {
  Var values;
  Tensor indices;
};

// The k largest along `dim`, largest first. It passes over x twice for each of them.
TopK topk(const Var& x, int64_t k, int dim);
// The dimension is dropped unless `keep_dim`.
Var max(const Var& x, int dim, bool keep_dim = false);
// For the larger of each element and a number, use clamp; and of two tensors, where(a > b, a, b).
template <std::floating_point Number>
Var max(const Var& x, Number number) = delete;
Tensor argmax(const Var& x, int dim, bool keep_dim = false);

}  // namespace ft
