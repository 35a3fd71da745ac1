// Elementwise comparisons, which return bool tensors and have no gradient, and where(), which selects by such
// a tensor. They accept every dtype, and their shapes broadcast as in NumPy.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// A tensor or a number. Two tensors must share a dtype and a device, and a number is converted to those of
// the other operand.
struct Operand {
  Operand(Var value) : var(std::move(value)), is_number(false) {}
  Operand(Tensor value) : Operand(Var(std::move(value))) {}
  Operand(double value) : number(value) {}

  Var var;
  double number = 0;
  bool is_number = true;
};

namespace detail {
// Both operands as Vars of one dtype and device. If both are numbers, that is f32 on `device`.
std::array<Var, 2> as_vars(const char* op, const Operand& a, const Operand& b, Device device = Device::cpu);
}  // namespace detail

Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
inline Tensor operator>(const Operand& a, const Operand& b) { return b < a; }
inline Tensor operator>=(const Operand& a, const Operand& b) { return b <= a; }
Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);

// Returns `a` where the bool `condition` is true, and `b` elsewhere. If both are numbers, the result is f32.
// Saves the condition.
Var where(const Tensor& condition, const Operand& a, const Operand& b);

}  // namespace ft
