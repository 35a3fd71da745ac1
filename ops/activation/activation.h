// Functions of one element. Each saves its input.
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

}  // namespace ft
