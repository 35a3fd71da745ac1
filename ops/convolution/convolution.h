// The short causal convolution that Mamba, Hyena and Canon layers put along a sequence.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// Convolves each channel of x [B, T, C] with its own row of `weight` [C, K], and adds an optional `bias` [C]:
//   y[b, t, c] = bias[c] + the sum over k of weight[c, k] x[b, t - (K - 1) + k, c]
// Tokens before the first count as zeros, so the last column of the weight meets the current token. It knows
// nothing of packed documents or of a KV cache. Saves x and the weight.
Var causal_conv(const Var& x, const Var& weight, const Var& bias = {});

}  // namespace ft
