// LayerNorm and RMSNorm, along the last dimension. Both save x and two statistics per row for backward.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// (x - mean) / sqrt(variance + epsilon) * weight + bias. The bias may be left undefined.
Var layer_norm(const Var& x, const Var& weight, const Var& bias = {}, double epsilon = 1e-5);
// x / sqrt(mean(x^2) + epsilon) * weight.
Var rms_norm(const Var& x, const Var& weight, double epsilon = 1e-5);

}  // namespace ft
