// Elementwise arithmetic. Operands share a dtype and a device, and their shapes broadcast as in NumPy.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

Var operator+(const Var& a, const Var& b);
Var operator-(const Var& a, const Var& b);
Var operator*(const Var& a, const Var& b);
Var operator/(const Var& a, const Var& b);

Var operator+(const Var& a, double b);
Var operator*(const Var& a, double b);
Var operator-(double a, const Var& b);
Var operator/(double a, const Var& b);
inline Var operator+(double a, const Var& b) { return b + a; }
inline Var operator*(double a, const Var& b) { return b * a; }
inline Var operator-(const Var& a, double b) { return a + -b; }
inline Var operator/(const Var& a, double b) { return a * (1 / b); }
inline Var operator-(const Var& a) { return a * -1.0; }

// Computes x + gates * y in one pass, for x [..., N], y [..., M] and gates [..., G]. Each gate scales M / G
// adjacent columns of y, and M / G must divide N too. If M < N, y is added to the last M columns of x, such
// as the v part of a packed QKV. Saves y and the gates.
Var add_gated(const Var& x, const Var& y, const Var& gates);

}  // namespace ft
