// Embedding lookup.
#pragma once

#include <optional>

#include "flashtape/autograd/var.h"

namespace ft {

// Looks up the i32 `ids` [...] in `table` [V, C], and returns [..., C]. An id out of range throws: at once on
// the CPU, and on the GPU when a value is next read on the host. If `count` is given, the rows from `count`
// on are padding, and their ids are out of range too. Saves the ids.
Var embedding(const Var& table, const Tensor& ids, std::optional<int64_t> count = {});

}  // namespace ft
