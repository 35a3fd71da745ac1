// What map.cpp needs of each device.
#pragma once

#include "flashtape/core/map.h"

namespace ft::detail {

// Brings the dimensions that the CPU's patches cover to the front, and cuts a reduction into parts.
void arrange_for_cpu(Plan& plan);

// Forms teams, and cuts a reduction into parts. `streamed` has a bit for each operand that is read or written
// once for each element.
void arrange_for_gpu(Plan& plan, unsigned streamed);
// Whether an operand's rows are contiguous, and start on 16 bytes (bool on 8).
bool can_be_packed(const Walk& walk, int operand);
// The dimension along which a thread's elements lie, if they cannot be runs. It is the one in which an
// operand is contiguous, if that is not the first, and otherwise the first that leaves few threads idle.
int dimension_to_share(const Walk& walk);

// The kernel that runs a formula. It computes in the dtype `real`.
struct PlannedLoops {
  const Loops& loops;
  const Plan& plan;
  DType real;

  void cpu() const;
  void cuda() const;
};

// Copies operand 1 to operand 0, with no buffer between them.
void copy_on_cpu(const Walk& walk);

}  // namespace ft::detail
