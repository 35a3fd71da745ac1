// Ops that rearrange or convert. The views save nothing and copy nothing.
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

Var contiguous(const Var& x);
Var cast(const Var& x, DType dtype);
Var concat(const std::vector<Var>& parts, int dim);

}  // namespace ft
