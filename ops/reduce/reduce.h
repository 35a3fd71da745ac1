// Reductions and running sums. 16-bit values are summed in f32, and the result is rounded once. Sums are
// taken in a fixed order. All but mean also take i32, and the sum of a bool tensor is an i32 count.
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
