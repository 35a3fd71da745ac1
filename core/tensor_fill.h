// The kernels behind Tensor's fill, copy_from and add_from.
#pragma once

#include "flashtape/core/map.h"

namespace ft::detail {

struct Identity {
  template <class R>
  FT_HOST_DEVICE R operator()(R x) const {
    return x;
  }
};

struct Sum {
  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return a + b;
  }
};

struct Constant {
  double value;
  FT_HOST_DEVICE double operator()() const { return value; }
};

struct Count {
  int32_t* out;
  FT_HOST_DEVICE void operator()(int64_t i) const { out[i] = static_cast<int32_t>(i); }
};

// Unlike Map, these two take every dtype.
struct Fill {
  Walk walk;
  DType dtype;
  double value;

  void cpu() const;
  void cuda() const;
};

struct Convert {
  Walk walk;
  DType to, from;

  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
