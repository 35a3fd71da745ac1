// The kernels of a fused MLP. Below, z is the first layer's result and h the activation of z. With a gated
// activation, a row of z has the gates and then the values that they multiply.
#pragma once

#include "flashtape/ops/activation/formulas.h"
#include "flashtape/ops/matmul/fused_product.h"

namespace ft::detail {

// dz, from dh and z, twice: to be stored, and to be summed into the bias's gradient.
struct GeluGradient {
  template <class R>
  FT_HOST_DEVICE Values<R, 2> operator()(R dh, R z) const {
    const R dz = dh * Gelu<R>::slope(z);
    return {{dz, dz}};
  }
};

// On Hopper: h, from z = x up^T + bias. In place of each element of z, it stores the slope of h by it.
struct HiddenProduct {
  FusedProduct product;
  MlpKind kind;
  Tensor bias, slopes;  // either may be undefined
  Tensor h;
  Tensor largest;  // if it is defined, one f32 that is raised to h's largest magnitude

  void cuda() const;
};

// On Hopper: dz, from dh = dy down.
struct HiddenGradientProduct {
  FusedProduct product;
  MlpKind kind;
  Tensor slopes;  // For a squared ReLU this is h, since the slope is twice its root.
  Tensor dz;
  Tensor largest;  // likewise, for dz
  // If it is defined, f32 rows that add up to the sum of dz's rows: one for each warp of the epilogue and
  // each tile of rows. A gated activation gives none.
  Tensor sums;

  void cuda() const;
};

}  // namespace ft::detail
