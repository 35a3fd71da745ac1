// Sums and means. 16-bit values are summed in f32, and the result is rounded once.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// These reduce all elements to a scalar.
Var sum(const Var& x);
Var mean(const Var& x);
// These reduce one dimension, which is dropped unless `keep_dim` is set.
Var sum(const Var& x, int dim, bool keep_dim = false);
Var mean(const Var& x, int dim, bool keep_dim = false);

}  // namespace ft
