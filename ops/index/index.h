// Ops that pick elements by i32 indices, and ops that find such indices. Indices may be on either device. An
// index out of range throws: at once on the CPU, and on the GPU when a value is next read on the host. Sums
// are taken in a fixed order, so results are deterministic.
#pragma once

#include <concepts>

#include "flashtape/autograd/var.h"

namespace ft {

// Returns y, shaped like `index`. For dim = 1, y[i][j][k] = x[i][index[i][j][k]][k]. The index has the rank
// of x, and is no larger than x in the other dimensions.
Var gather(const Var& x, int dim, const Tensor& index);
// Returns the slices of x along `dim` that `index` [N] lists.
Var index_select(const Var& x, int dim, const Tensor& index);
// Returns a copy of x in which slice n of `source` along `dim` is added to slice index[n], for `index` [N].
Var index_add(const Var& x, int dim, const Tensor& index, const Var& source);

// In topk, max and argmax, NaN counts as the largest value. Among equal values, the one with the lowest index
// comes first and gets the gradient. The dimension can have at most 2^24 elements.
struct TopK {
  Var values;
  Tensor indices;
};

// Returns the k largest values along `dim`, largest first. It makes two passes over x for each of the k.
TopK topk(const Var& x, int64_t k, int dim);
// The dimension is dropped unless `keep_dim`.
Var max(const Var& x, int dim, bool keep_dim = false);
// There is no elementwise max. Use clamp against a number, and where(a > b, a, b) for two tensors.
template <std::floating_point Number>
Var max(const Var& x, Number number) = delete;
Tensor argmax(const Var& x, int dim, bool keep_dim = false);

}  // namespace ft
