// Matrix products. They accumulate in f32 (f64 for f64), never use TF32, and save an operand only
// if the other needs a gradient.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// scale * a b, for a [..., M, K] and b [..., K, N]; the leading dimensions broadcast.
// Transposed and sliced operands are read in place.
Var matmul(const Var& a, const Var& b, double scale = 1);

// x weight^T + bias + residual, for x [..., in], weight [out, in], and optionally a bias [out] and a residual
// [..., out], which the product adds as it writes.
Var linear(const Var& x, const Var& weight, const Var& bias = {}, const Var& residual = {});

// linear(x, weight + scale * b a, bias, residual), for a [rank, in] and b [out, rank]. Where x has enough
// rows for that to be faster, the sum is made first, and is then rounded to the dtype as trained weights are.
Var low_rank_linear(const Var& x, const Var& weight, const Var& a, const Var& b, double scale = 1,
                    const Var& bias = {}, const Var& residual = {});

// linear(gelu(linear(x, up, up_bias)), down, down_bias, residual). On Hopper in bf16, the activation is
// applied as the first product is written, and its slope as the second one's gradient is.
Var gelu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
             const Var& residual = {});
// The same with relu_squared.
Var relu_squared_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
                     const Var& residual = {});
// The same with swiglu, so `up` is [2 hidden, in].
Var swiglu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
               const Var& residual = {});
// The same with gates that go through gelu instead of silu.
Var geglu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
              const Var& residual = {});

}  // namespace ft
