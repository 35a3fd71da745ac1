// The formulas behind Tensor's fill and range.
#pragma once

#include "flashtape/core/map.h"

namespace ft::detail {

struct Fill {
  static constexpr bool kTakesIntegers = true;
  double value;

  FT_HOST_DEVICE double operator()() const { return value; }
};

struct Count {
  int32_t* out;
  FT_HOST_DEVICE void operator()(int64_t i) const { out[i] = static_cast<int32_t>(i); }
};

}  // namespace ft::detail
