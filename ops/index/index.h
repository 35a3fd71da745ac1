// Ops that pick elements by i32 indices, which may be on either device. An index out of range throws: at once
// on the CPU, and on the GPU when a value is next read on the host. Where an index repeats, the order of its
// sum varies on the GPU, except in deterministic mode. gather and index_select take any dtype.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// Returns y, shaped like `index`. For dim = 1, y[i][j][k] = x[i][index[i][j][k]][k]. The index has the rank
// of x, and is no larger than x in the other dimensions.
Var gather(const Var& x, int dim, const Tensor& index);
// Returns the slices of x along `dim` that `index` [N] lists.
Var index_select(const Var& x, int dim, const Tensor& index);
// Returns a copy of x in which slice n of `source` along `dim` is added to slice index[n], for `index` [N].
Var index_add(const Var& x, int dim, const Tensor& index, const Var& source);

}  // namespace ft
