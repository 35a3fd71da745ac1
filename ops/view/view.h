// Ops that reshape, slice, join or convert tensors. Those that return views save nothing and copy nothing.
#pragma once

#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

// One size may be -1. Copies only if the strides allow no view.
Var reshape(const Var& x, const Shape& shape);
Var permute(const Var& x, const Shape& order);
Var transpose(const Var& x, int a, int b);
// The range [begin, end) of one dimension.
Var slice(const Var& x, int dim, int64_t begin, int64_t end);
Var broadcast_to(const Var& x, const Shape& shape);
// Removes a dimension, whose size must be 1.
Var squeeze(const Var& x, int dim);
// Adds a dimension of size 1, which is dimension `dim` of the result.
Var unsqueeze(const Var& x, int dim);
// Splits x along `dim` into slices of `size`, of which the last may be shorter, or into slices of the given
// `sizes`, which must add up to the dimension's size.
std::vector<Var> split(const Var& x, int64_t size, int dim);
std::vector<Var> split(const Var& x, std::initializer_list<int64_t> sizes, int dim);
std::vector<Var> split(const Var& x, const std::vector<int64_t>& sizes, int dim);

Var contiguous(const Var& x);
Var cast(const Var& x, DType dtype);
Var concat(const std::vector<Var>& parts, int dim);
// Lengthens one dimension by `before` elements at its start and `after` at its end, which all have this
// value.
Var pad(const Var& x, int dim, int64_t before, int64_t after, double value = 0);
// Joins parts of one shape along a new dimension.
Var stack(const std::vector<Var>& parts, int dim);

}  // namespace ft
