// Checks an op's derivative against finite differences.
#pragma once

#include <functional>
#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

// Compares the gradients that the tape finds for `function` with central differences, in f64 on the CPU, and
// throws an Error that names the first element where they differ by more than `tolerance` (relative to the
// larger of 1 and the gradient). Every call of `function` draws the same random numbers.
// Inputs that are not floating are passed as constants. Backward runs twice: with a dense gradient for the
// output, and with a strided one.
void check_gradients(const std::function<Var(const std::vector<Var>&)>& function,
                     const std::vector<Tensor>& inputs, double tolerance = 1e-6);

}  // namespace ft
