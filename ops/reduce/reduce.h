#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// Over all elements, to a scalar. Sums of 16-bit values are taken in f32 and rounded once.
Var sum(const Var& x);
Var mean(const Var& x);
// Over one dimension, which is dropped unless `keep_dim`.
Var sum(const Var& x, int dim, bool keep_dim = false);
Var mean(const Var& x, int dim, bool keep_dim = false);

}  // namespace ft
