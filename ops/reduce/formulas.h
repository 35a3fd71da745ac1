#pragma once

#include "flashtape/core/map.h"
#include "flashtape/ops/map/functions.h"

namespace ft::detail {

struct WithPosition : Identity {
  static constexpr bool kTakesPosition = true;
};

// Combines pairs of a value and its position into the largest or the smallest. NaN wins, and of equal values
// the first.
template <bool kLarger>
struct Best {
  static constexpr int64_t kMostPositions = 1 << 24;  // so that a float holds each

  // If nothing beats this, all values equal it, and the first of them is at 0.
  template <class R, size_t M>
  FT_HOST_DEVICE static Values<R, 2> none() {
    if constexpr (std::is_integral_v<R>) {
      return {{kLarger ? INT32_MIN : INT32_MAX, 0}};
    } else {
      return {{kLarger ? -kInfinity<R> : kInfinity<R>, 0}};
    }
  }

  template <class R>
  FT_HOST_DEVICE static Values<R, 2> combine(Values<R, 2> a, Values<R, 2> b) {
    const auto beats = [](R x, R y) {
      return Extremum<kLarger>::beats(x, y) | (math::is_nan(x) & !math::is_nan(y));
    };
    const bool takes_b = beats(b.at[0], a.at[0]) | (!beats(a.at[0], b.at[0]) & (b.at[1] < a.at[1]));
    return {{takes_b ? b.at[0] : a.at[0], takes_b ? b.at[1] : a.at[1]}};
  }

  template <class R>
  FT_HOST_DEVICE static Values<R, 2> append(Values<R, 2> a, Values<R, 2> b) {
    const bool keeps_a = (kLarger ? b.at[0] <= a.at[0] : b.at[0] >= a.at[0]) | math::is_nan(a.at[0]);
    return {{keeps_a ? a.at[0] : b.at[0], keeps_a ? a.at[1] : b.at[1]}};
  }

  static Loops of_partials() { return compile<2, Best>(kIdentity); }
};

// Running sums along the middle dimension of contiguous [outer, length, inner] tensors, from the last element
// if `reversed`. The GPU cuts the length into parts of `run`, counted from that end.
struct Scan {
  Tensor x, y;
  bool reversed;
  int64_t run;
  Tensor carries;  // [outer, parts - 1, inner]: the running sums of all parts but the last to be reached

  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
