// Dropout, with an optional fused residual addition.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// Zeroes each element with the given probability (rounded to a multiple of 2^-16), and scales the rest to
// keep the mean. It saves nothing: backward draws the mask again.
// An optional `residual`, with x's shape and dtype, is added to the result in the same pass.
Var dropout(const Var& x, double probability, const Var& residual = {});

}  // namespace ft
