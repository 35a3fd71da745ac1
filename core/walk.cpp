#include "flashtape/core/walk.h"

#include <numeric>

namespace ft::detail {
namespace {

int64_t stored_elements(const Tensor& x) {
  int64_t count = x.defined() ? 1 : -1;
  for (int d = 0; d < x.rank(); ++d) count *= x.strides()[d] != 0 ? x.dim(d) : 1;
  return count;
}

}  // namespace

const Tensor& largest_of(std::span<const Tensor> tensors) {
  return *std::ranges::max_element(tensors, {}, stored_elements);
}

Tensor empty_in_order_of(const Tensor& model, const Shape& shape, DType dtype) {
  if (model.is_contiguous() || model.rank() != shape.rank() || stored_elements(model) != model.numel())
    return Tensor::empty(shape, dtype, model.device());
  std::vector<int> order(shape.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int d) { return model.strides()[d]; });
  Shape stored = shape, back = shape;
  for (int place = 0; place < shape.rank(); ++place)
    stored[place] = shape[order[place]], back[order[place]] = place;
  return Tensor::empty(stored, dtype, model.device()).permute(back);
}

Walk::Walk(const Shape& shape, std::span<const Tensor> tensors, int outputs)
    : operands(static_cast<int>(tensors.size())), rank(shape.rank()) {
  std::reverse_copy(shape.begin(), shape.end(), sizes);
  for (int k = 0; k < operands; ++k) {
    const Tensor& x = tensors[k];
    if (!x.defined()) continue;
    defined |= 1U << k;
    dtypes[k] = x.dtype();
    data[k] = k < outputs ? x.mutable_raw() : const_cast<void*>(x.raw());
    const Shape given = x.shape() == shape ? x.strides() : x.broadcast_to(shape).strides();
    for (int d = 0; d < rank; ++d) strides[d][k] = given[-1 - d];
  }
  leader = static_cast<int>(&largest_of(tensors) - tensors.data());
  simplify();
}

void Walk::simplify() {
  // A stride of 0 becomes the largest, so what the leader repeats goes outermost.
  const auto spacing = [&](int d) { return static_cast<uint64_t>(strides[d][leader] - 1); };
  for (int next = 1; next < rank; ++next) {
    for (int d = next; d > 0 && spacing(d) < spacing(d - 1); --d) swap_dimensions(d, d - 1);
  }
  int kept = 0;
  for (int d = 0; d < rank; ++d) {
    if (sizes[d] == 1) continue;
    bool continues = kept > 0;
    for (int k = 0; continues && k < operands; ++k)
      continues = strides[d][k] == strides[kept - 1][k] * sizes[kept - 1];
    if (continues) {
      sizes[kept - 1] *= sizes[d];
    } else {
      swap_dimensions(kept++, d);
    }
  }
  for (int d = kept; d < kMaxRank; ++d) sizes[d] = 1, std::fill_n(strides[d], operands, 0);
  rank = std::max(kept, 1);
}

void Walk::swap_dimensions(int a, int b) {
  if (a == b) return;
  std::swap(sizes[a], sizes[b]);
  std::swap_ranges(strides[a], strides[a] + operands, strides[b]);
  rank = std::max({rank, a + 1, b + 1});
}

int64_t Walk::count(int first) const {
  return std::accumulate(sizes + first, sizes + kMaxRank, int64_t{1}, std::multiplies());
}

int Walk::crossing_dimension(int operand) const {
  for (int d = 1; d < rank && strides[0][operand] > 1; ++d) {
    if (strides[d][operand] == 1) return d;
  }
  return 0;
}

}  // namespace ft::detail
