// The general fused kernels: any dtype, strides and head size, with all arithmetic in f32 (f64 for f64).
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

struct TiledForward {
  const FusedCall& call;
  Tensor workspace;

  void cpu() const;
  void cuda() const;
};

struct TiledBackward {
  const FusedCall& call;
  Tensor workspace;  // on the GPU, one f32 for each row of m

  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
