#pragma once

#include "flashtape/core/index_fault.h"
#include "flashtape/core/rows.h"
#include "flashtape/ops/map/builtin.h"

namespace ft::detail {

struct Affine {
  Number scale, shift;

  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return x * scale.as<R>() + shift.as<R>();
  }
};

// The quotient of integers, rounded down, or the remainder that this leaves.
struct IntegerDivision {
  static constexpr bool kTakesIntegers = true;
  bool gives_remainder;
  IndexCheck check;
  const char* by_zero = "an i32 tensor was divided by 0";

  FT_HOST_DEVICE int32_t operator()(int32_t a, int32_t b) const {
#ifdef __CUDA_ARCH__
    if (b == 0) return check.raise(by_zero), 0;
    const int32_t truncated = b == -1 ? Difference()(0, a) : a / b;  // which may wrap around
#else
    // The CPU's vectors divide only floating numbers, and cannot raise the fault. So b is checked before.
    const double exact = static_cast<double>(a) / b;
    const auto truncated = static_cast<int32_t>(exact > INT32_MAX ? INT32_MIN : exact);
#endif
    const int32_t rest = Difference()(a, Product()(truncated, b));
    const bool rounded_up = (rest != 0) & ((a ^ b) < 0);
    return gives_remainder ? rest + (rounded_up ? b : 0) : truncated - (rounded_up ? 1 : 0);
  }
};

// In these two, a row is the columns that share a gate. For each token, x has `x_rows` rows, and y is added
// to the last `y_rows` of them.
struct GatedRows {
  int64_t x_rows, y_rows;
};

// Runs on each row of x.
template <class T>
struct AddGated {
  using Element = T;
  using R = Real<T>;
  GatedRows layout;
  const T *x, *y, *gates;
  T* out;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width, token = row.index / layout.x_rows;
    const int64_t within_y = row.index - token * layout.x_rows - (layout.x_rows - layout.y_rows);
    if (within_y < 0)
      return row.map(
          out + at, [](int, R a) { return a; }, x + at);
    const int64_t y_row = token * layout.y_rows + within_y;
    const R gate = widen(gates[y_row]);
    row.map(
        out + at, [gate](int, R a, R b) { return a + gate * b; }, x + at, y + y_row * row.width);
  }
};

// Runs on each row of y.
template <class T>
struct AddGatedBackward {
  using Element = T;
  using R = Real<T>;
  GatedRows layout;
  bool accumulate;
  const T *dout, *y, *gates;
  T* dy;
  R* dgates;  // one for each row

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width, token = row.index / layout.y_rows;
    const T* d = dout + at + (token + 1) * (layout.x_rows - layout.y_rows) * row.width;
    const R dgate = row.sum([](int, R a, R b) { return a * b; }, d, y + at);
    if (row.leader()) dgates[row.index] = dgate;
    const auto scaled = [gate = widen(gates[row.index])](int, R a, R earlier = 0) {
      return earlier + gate * a;
    };
    accumulate ? row.map(dy + at, scaled, d, dy + at) : row.map(dy + at, scaled, d);
  }
};

}  // namespace ft::detail
