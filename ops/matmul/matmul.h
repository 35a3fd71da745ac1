// Matrix products. They accumulate in f32 (f64 for f64), never use TF32, and save both operands.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// scale * a b, for a [..., M, K] and b [..., K, N]; the leading dimensions broadcast.
// Transposed and sliced operands are read in place.
Var matmul(const Var& a, const Var& b, double scale = 1);

// x weight^T + bias, for x [..., in], weight [out, in] and an optional bias [out].
Var linear(const Var& x, const Var& weight, const Var& bias = {});

}  // namespace ft
