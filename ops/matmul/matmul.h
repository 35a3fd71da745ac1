// Matrix products, linear layers and fused MLPs. They accumulate in f32 (f64 for f64 inputs), never use TF32,
// and save an operand only if the other needs a gradient.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// scale * a b, for a [..., M, K] and b [..., K, N]; the leading dimensions broadcast.
// Transposed and sliced operands are read in place.
Var matmul(const Var& a, const Var& b, double scale = 1);

// x weight^T + bias + residual, for x [..., in] and weight [out, in]. The bias [out] and the residual
// [..., out] are optional, and need no pass of their own if `out` is a multiple of 8.
Var linear(const Var& x, const Var& weight, const Var& bias = {}, const Var& residual = {});

// A linear layer for each group of rows: y[r] = x[r] weight[groups[r]]^T, for x [R, in], weight [G, out, in]
// and i32 `groups` [R] in ascending order. A group may have any number of rows, or none. The GPU finds the
// groups' sizes itself, so a CUDA graph can replay this with other groups. Wrong groups throw as an index out
// of range does.
Var grouped_linear(const Var& x, const Var& weight, const Tensor& groups);

// LoRA's layer: linear(x, weight + scale * b a, bias, residual), for a [rank, in] and b [out, rank]. If x has
// enough rows for it to be faster, the update is first added to the weight, and that sum is rounded to the
// dtype, as trained weights are.
Var low_rank_linear(const Var& x, const Var& weight, const Var& a, const Var& b, double scale = 1,
                    const Var& bias = {}, const Var& residual = {});

// linear(gelu(linear(x, up, up_bias)), down, down_bias, residual). On Hopper in bf16, the activation is fused
// into the first product, and its derivative into the second product's backward pass.
Var gelu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
             const Var& residual = {});
// Like gelu_mlp, with gelu_erf as the activation.
Var gelu_erf_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
                 const Var& residual = {});
// Like gelu_mlp, with relu_squared as the activation.
Var relu_squared_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
                     const Var& residual = {});
// Like gelu_mlp, with swiglu as the activation, so `up` is [2 hidden, in].
Var swiglu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
               const Var& residual = {});
// Like swiglu_mlp, with geglu as the activation.
Var geglu_mlp(const Var& x, const Var& up, const Var& up_bias, const Var& down, const Var& down_bias,
              const Var& residual = {});

}  // namespace ft
