// The kernels of grouped_linear.
#pragma once

#include "flashtape/core/index_fault.h"
#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {

// Finds the row at which each group starts, and where the last ends. An item is a row or a group, whichever
// there are more of. Even for wrong groups, the starts ascend from 0 to `rows`.
struct FindStarts {
  IndexCheck is_group;
  const char* out_of_order;
  const int32_t* groups;
  int rows, count;
  int32_t* starts;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (i < rows && is_group(groups[i]) && i > 0 && groups[i] < groups[i - 1]) is_group.raise(out_of_order);
    if (i > count) return;
    int low = i == count ? rows : 0;
    for (int high = i == 0 ? 0 : rows; low < high;) {
      const int middle = (low + high) / 2;
      groups[middle] < i ? low = middle + 1 : high = middle;
    }
    starts[i] = low;
  }
};

// Each group's rows of a are multiplied by:
enum class Grouped : uint8_t {
  forward,          // its weight^T, so c [R, n] = a [R, k] b [G, n, k]^T
  input_gradient,   // its weight, so c [R, n] = a [R, k] b [G, k, n]
  weight_gradient,  // its rows of b, so c [G, m, n] = a [R, m]^T b [R, n], in f32
};

// On the GPU. All tensors are dense, and 16-bit rows have a multiple of 8 elements.
struct GroupedProduct {
  Grouped kind;
  Tensor a, b, starts;
  GradTarget c;

  void cuda() const;
  void hopper() const;  // for 16 bits
};

}  // namespace ft::detail
