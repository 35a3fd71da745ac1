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

// x + gates * y in one pass, for x [..., N] and y [..., M]. If M is under N, y is added to the last M
// columns, as to the values of a packed QKV. Each of the `gates` [..., G] scales M / G neighbouring columns,
// a number that must divide N too. Saves y and the gates.
Var add_gated(const Var& x, const Var& y, const Var& gates);

}  // namespace ft
