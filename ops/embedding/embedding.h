#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// The rows of `table` [V, C] that the i32 `ids` [...] name, as [..., C]. An id out of range throws: at once
// on the CPU, and at the next read on the GPU. Saves the ids.
Var embedding(const Var& table, const Tensor& ids);

}  // namespace ft
