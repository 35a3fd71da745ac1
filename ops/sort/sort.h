// Sorting and selection along one dimension, for floating and i32 tensors of up to 2^30 elements. NaN counts
// as the largest value, and equal values keep their order, so results are deterministic. Gradients go back to
// where each value came from. Saves the indices.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

struct TopK {
  Var values;
  Tensor indices;  // i32: where each value was along the dimension
};

// Returns the k largest values along `dim`, largest first.
TopK topk(const Var& x, int64_t k, int dim);
TopK sort(const Var& x, int dim, bool descending = false);
// The indices that sort() would return.
Tensor argsort(const Var& x, int dim, bool descending = false);

}  // namespace ft
