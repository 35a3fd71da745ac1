// What host code needs to know of Hopper's product with an epilogue, which is in fused_product.cuh.
#pragma once

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/matmul/factor.h"

namespace ft::detail {

// The factors of a b. Each op's kernel struct adds the tensors of its epilogue.
struct FusedProduct {
  static constexpr int kTileRows = 128, kTileColumns = 256;
  static constexpr int kEpilogueWarps = 4;

  // Whether the kernel can multiply x [..., in] by a linear layer's weight, or by its transpose. With less
  // than a tile of rows, most of its work would be wasted.
  static bool takes(const Tensor& x, const Tensor& weight) {
    if (x.device() != Device::cuda || x.dtype() != DType::bf16 || gpu::target().capability != 90)
      return false;
    const int64_t rows = x.shape().numel(0, x.rank() - 1);
    return kTileRows <= rows && rows < 1 << 30 && is_dense(x) && is_dense(weight) && weight.numel() > 0 &&
           weight.dim(0) % 8 == 0 && weight.dim(1) % 8 == 0;
  }

  // Whether it is also faster than cuBLASLt and a pass. With few tiles most multiprocessors would idle, which
  // costs more than the pass does unless the sums are short.
  static bool pays(const Tensor& x, const Tensor& weight) {
    const int64_t tiles =
        ceil_div(x.shape().numel(0, x.rank() - 1), kTileRows) * ceil_div(weight.dim(0), kTileColumns);
    return takes(x, weight) && (weight.dim(1) < 512 || 2 * tiles >= gpu::target().multiprocessors);
  }

  Factor a, b;

  int64_t rows() const { return as_rows(a.by_rows).dim(0); }
  int64_t columns() const { return b.by_columns.dim(1); }
};

// Runs a kernel struct that has such a `product`.
template <class Kernel>
void run_fused_product(const Kernel& kernel) {
  const FusedProduct& product = kernel.product;
  count_flops(2 * static_cast<double>(product.rows()) * static_cast<double>(product.b.by_columns.numel()));
  run(Device::cuda, kernel);
}

}  // namespace ft::detail
