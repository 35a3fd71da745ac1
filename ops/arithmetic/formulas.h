#pragma once

#include "flashtape/core/tensor_fill.h"  // Sum

namespace ft::detail {

struct Difference {
  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return a - b;
  }
};

struct Product {
  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return a * b;
  }
};

struct Quotient {
  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return a / b;
  }
};

struct Affine {
  double scale, shift;

  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return x * static_cast<R>(scale) + static_cast<R>(shift);
  }
};

}  // namespace ft::detail
