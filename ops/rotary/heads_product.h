#pragma once

#include "flashtape/ops/matmul/fused_product.h"

namespace ft::detail {

// The kernel of linear_and_rotate on Hopper.
struct HeadsProduct {
  FusedProduct product;
  int kv_heads;
  float epsilon;
  Tensor bias;  // or undefined
  Tensor y;     // [B, T, Hq + 2 Hkv, D]
  Tensor table{};
  Tensor q_weight{}, k_weight{};  // undefined if there is no norm
  Tensor qk{};  // if it is defined, it gets the heads of q and k as they were before the norm

  void cuda() const;
};

}  // namespace ft::detail
