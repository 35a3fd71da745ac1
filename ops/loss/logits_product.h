#pragma once

#include "flashtape/ops/loss/formulas.h"
#include "flashtape/ops/matmul/fused_product.h"

namespace ft::detail {

// On Hopper, the losses of a chunk of rows, with no pass over their logits. If there is a `dlogits`, it gets
// the gradient of the summed loss, except that each row is still to be multiplied by its factor.
struct LogitsProduct {
  FusedProduct product;
  Tensor x, weight;  // the factors in bf16
  int classes;
  IndexCheck is_class;
  float softcap;
  Tensor targets;      // i32 [rows]
  Tensor terms;        // f32 [rows, 2]: the row's loss, and 1 if it counts
  Tensor row_factors;  // f32 [rows]
  Tensor dlogits;
  Tensor tile_sums;  // a workspace: f32 [rows, tiles across, 2]

  void cuda() const;
};

}  // namespace ft::detail
