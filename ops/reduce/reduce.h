// Reductions and running sums. Values are summed in f32 or wider, and the result is rounded once. The order
// of a sum depends only on the device and on how the input lies in memory. All but mean also take i32, and
// the sum of a bool tensor is an i32 count.
#pragma once

#include <concepts>

#include "flashtape/autograd/var.h"

namespace ft {

// These reduce all elements to a scalar.
Var sum(const Var& x);
Var mean(const Var& x);

// The rest of the reductions take one dimension, which is dropped unless `keep_dim` is set.
Var sum(const Var& x, int dim, bool keep_dim = false);
Var mean(const Var& x, int dim, bool keep_dim = false);

// In these four, NaN wins over any number. Among equal values, the one with the lowest index is chosen and
// gets the gradient. The dimension can have at most 2^24 elements.
Var max(const Var& x, int dim, bool keep_dim = false);
Var min(const Var& x, int dim, bool keep_dim = false);
Tensor argmax(const Var& x, int dim, bool keep_dim = false);
Tensor argmin(const Var& x, int dim, bool keep_dim = false);
// To compare each element with a number, use maximum and minimum.
template <std::floating_point Number>
Var max(const Var& x, Number number) = delete;
template <std::floating_point Number>
Var min(const Var& x, Number number) = delete;

// Returns y, shaped like x, where y[i] = x[0] + ... + x[i] along `dim`. Saves nothing.
Var cumsum(const Var& x, int dim);

}  // namespace ft
