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

// Copies operand 1 to operand 0, with no buffer between them.
void copy_on_cpu(const Walk& walk);

}  // namespace ft::detail
