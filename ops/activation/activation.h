// Activations and other elementwise functions. Each saves its input for backward.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

Var exp(const Var& x);
Var log(const Var& x);
Var sqrt(const Var& x);
Var abs(const Var& x);
Var sin(const Var& x);
Var cos(const Var& x);
Var pow(const Var& x, double exponent);
// Limits x to [low, high], either of which may be infinite. The gradient passes where x is strictly between
// them.
Var clamp(const Var& x, double low, double high);
Var tanh(const Var& x);
Var sigmoid(const Var& x);
// log(sigmoid(x)), which stays finite for large negative x.
Var log_sigmoid(const Var& x);
Var relu(const Var& x);
// max(x, 0)^2.
Var relu_squared(const Var& x);
Var silu(const Var& x);
// GELU's tanh approximation, as in GPT-2.
Var gelu(const Var& x);
// The exact GELU: x times the standard normal CDF of x.
Var gelu_erf(const Var& x);
// silu(gate) * up, where gate and up are the first and second halves of x [..., 2 N]. Returns [..., N].
Var swiglu(const Var& x);
// gelu(gate) * up, with the same layout as swiglu.
Var geglu(const Var& x);

}  // namespace ft
