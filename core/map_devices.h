// What map.cpp needs of each device.
#pragma once

#include "flashtape/core/map.h"

namespace ft::detail {

// Brings the dimensions that the CPU's patches cover to the front, and cuts a reduction into parts.
void arrange_for_cpu(Plan& plan);

// The kernel that runs a formula. It computes in the dtype `real`.
struct PlannedLoops {
  const Loops& loops;
  const Plan& plan;
  DType real;

  void cpu() const;
  void cuda() const;
};

// Copies operand 1 to operand 0. The GPU's kernel is for a transposition: operand 0 is contiguous along
// dimension 0 and operand 1 along dimension 1, and they share a dtype.
struct BlockedCopy {
  const Plan& plan;

  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
