// Communication between ranks, as ops on the tape. Every rank of the group must call the same ones in the
// same order, on tensors of one shape, and must run backward through them.
//
// The gradients are those of the sum of all ranks' losses. So if all ranks compute the same loss, divide it
// by the number of ranks.
#pragma once

#include "flashtape/autograd/var.h"
#include "flashtape/core/parallel/group.h"

namespace ft {

// Returns the sum of all ranks' x.
Var all_reduce(const Var& x, const Group& group);
// Returns all ranks' x, joined along `dim` in the order of the ranks.
Var all_gather(const Var& x, int dim, const Group& group);
// Sums all ranks' x, cuts the sum into equal parts along `dim`, and returns this rank's part.
Var reduce_scatter(const Var& x, int dim, const Group& group);

}  // namespace ft
