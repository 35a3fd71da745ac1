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

}  // namespace ft
