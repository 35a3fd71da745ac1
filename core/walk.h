// The layout of several tensors that a kernel goes through together.
#pragma once

#include <span>

#include "flashtape/core/scalar.h"
#include "flashtape/core/tensor.h"

namespace ft::detail {

// The operands are broadcast to one shape. Dimensions are in the order in which the largest operand lies in
// memory, with the innermost first, and are merged wherever all operands allow. Past `rank`, sizes are 1.
struct Walk {
  static constexpr int kMaxOperands = 13, kMaxRank = Shape::kMaxRank + 1;

  Walk() = default;
  // The kernel writes to the first `outputs` operands. Any operand may be undefined.
  Walk(const Shape& shape, std::span<const Tensor> tensors, int outputs = 1);

  // Orders the dimensions by the leader's strides, and merges them.
  void simplify();
  void swap_dimensions(int a, int b);
  // The elements of the dimensions from `first` on.
  int64_t count(int first = 0) const;
  FT_HOST_DEVICE bool has(int operand) const { return (defined >> operand & 1) != 0; }
  // The dimension along which an operand is contiguous, if it is strided along dimension 0; or else 0.
  int crossing_dimension(int operand) const;

  // Where each of the first N operands keeps element number `index` of the dimensions from `first` on.
  template <int N>
  FT_HOST_DEVICE void locate(int64_t index, int64_t (&offsets)[N], int first = 0) const {
    for (int k = 0; k < N; ++k) offsets[k] = 0;
    FT_DO_NOT_UNROLL
    for (int d = first; d < rank; ++d) {
      const int64_t outer = d + 1 == rank ? 0 : index / sizes[d];
      for (int k = 0; k < N; ++k) offsets[k] += (index - outer * sizes[d]) * strides[d][k];
      index = outer;
    }
  }

  int operands = 0, rank = 0;
  int leader = 0;        // the largest operand
  unsigned defined = 0;  // a bit for each operand
  DType dtypes[kMaxOperands]{};
  void* data[kMaxOperands]{};
  int64_t sizes[kMaxRank]{};
  int64_t strides[kMaxRank][kMaxOperands]{};
};

// The first of the tensors that has the most elements in memory. At least one must be defined.
const Tensor& largest_of(std::span<const Tensor> tensors);

// A new tensor on the device of `model`. If `model` has that rank and is not broadcast, the dimensions lie in
// memory in the same order as its own do.
Tensor empty_in_order_of(const Tensor& model, const Shape& shape, DType dtype);

}  // namespace ft::detail
