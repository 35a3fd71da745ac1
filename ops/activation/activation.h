// Activations. Each saves its input.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

Var exp(const Var& x);
Var log(const Var& x);
Var sqrt(const Var& x);
Var tanh(const Var& x);
Var sigmoid(const Var& x);
Var relu(const Var& x);
Var silu(const Var& x);
// The tanh form, as in GPT-2.
Var gelu(const Var& x);
// The exact form: x times the normal distribution function of x.
Var gelu_erf(const Var& x);
// silu(gate) * up, where x [..., 2 N] holds the gates and then the ups.
Var swiglu(const Var& x);

}  // namespace ft
