#pragma once

#include <optional>

#include "flashtape/autograd/var.h"

namespace ft {

// The rows of `table` [V, C] that the i32 `ids` [...] name, as [..., C]. An id out of range throws: at once
// on the CPU, and at the next read on the GPU. With `count`, the rows from there on are padding, and
// out of range too. Saves the ids.
Var embedding(const Var& table, const Tensor& ids, std::optional<int64_t> count = {});

}  // namespace ft
