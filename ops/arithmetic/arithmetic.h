// Elementwise arithmetic. Operands share a dtype and a device, and their shapes broadcast as in NumPy.
// On i32, results are i32 too: they wrap around on overflow, and numbers must be whole.
#pragma once

#include <concepts>

#include "flashtape/ops/compare/compare.h"

namespace ft {

Var operator+(const Var& a, const Var& b);
Var operator-(const Var& a, const Var& b);
Var operator*(const Var& a, const Var& b);
// On i32 the quotient is rounded down, as by Python's //. Division by 0 throws as an index out of range does.
Var operator/(const Var& a, const Var& b);
// For i32 only. The remainder has the sign of b, as in Python, so (i - 1) % n is a valid index.
Var operator%(const Operand& a, const Operand& b);

namespace detail {
Var divide(double a, const Var& b);
Var divide(const Var& a, double b);
}  // namespace detail

Var operator+(const Var& a, double b);
Var operator*(const Var& a, double b);
Var operator-(double a, const Var& b);
Var operator-(const Var& a, double b);
// With an i32 tensor, the number must be of an integer type, so that i / 64.0 cannot be taken for a fraction.
Var operator/(double a, const Var& b);
Var operator/(const Var& a, double b);
template <std::integral Int>
Var operator/(Int a, const Var& b) {
  return detail::divide(static_cast<double>(a), b);
}
template <std::integral Int>
Var operator/(const Var& a, Int b) {
  return detail::divide(a, static_cast<double>(b));
}
inline Var operator+(double a, const Var& b) { return b + a; }
inline Var operator*(double a, const Var& b) { return b * a; }
inline Var operator-(const Var& a) { return a * -1.0; }

// The larger or the smaller of each pair, where one side may be a number. NaN wins, and in a tie each side
// gets half of the gradient. Saves both.
Var maximum(const Operand& a, const Operand& b);
Var minimum(const Operand& a, const Operand& b);

// Computes x + gates * y in one pass, for x [..., N], y [..., M] and gates [..., G]. Each gate scales M / G
// adjacent columns of y, and M / G must divide N too. If M < N, y is added to the last M columns of x, such
// as the v part of a packed QKV. Saves y and the gates.
Var add_gated(const Var& x, const Var& y, const Var& gates);

}  // namespace ft
