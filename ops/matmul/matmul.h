// Matrix products. They accumulate in f32 (f64 for f64), never use TF32, and save both operands.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// scale * a b, for a [..., M, K] and b [..., K, N]; the leading dimensions broadcast.
// Transposed and sliced operands are read in place.
Var matmul(const Var& a, const Var& b, double scale = 1);

// x weight^T + bias + residual, for x [..., in], weight [out, in], and optionally a bias [out] and a residual
// [..., out], which the product adds as it writes.
Var linear(const Var& x, const Var& weight, const Var& bias = {}, const Var& residual = {});

// gelu(linear(x, weight, bias)), whose backward takes GELU's slope and the bias's gradient in one pass.
Var linear_gelu(const Var& x, const Var& weight, const Var& bias = {});

}  // namespace ft
