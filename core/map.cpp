#include "flashtape/core/map.h"

namespace ft::detail {

Walk::Walk(const Tensor& out, std::span<const Tensor> inputs) : count(out.numel()) {
  const size_t operands = inputs.size() + 1;
  std::array<Shape, kMaxOperands> given{out.strides()};
  data[0] = out.mutable_raw();
  for (size_t k = 1; k < operands; ++k) {
    given.at(k) = inputs[k - 1].broadcast_to(out.shape()).strides();
    data[k] = const_cast<void*>(inputs[k - 1].raw());
  }
  for (int d = out.rank() - 1; d >= 0; --d) {
    if (out.dim(d) == 1) continue;
    bool continues = rank > 0;
    for (size_t k = 0; continues && k < operands; ++k) {
      continues = given[k][d] == strides[k][rank - 1] * sizes[rank - 1];
    }
    if (continues) {
      sizes[rank - 1] *= out.dim(d);
    } else {
      for (size_t k = 0; k < operands; ++k) strides[k][rank] = given[k][d];
      sizes[rank++] = out.dim(d);
    }
  }
  if (rank == 0) sizes[rank++] = 1;

  for (size_t k = 0; k < operands; ++k) {
    unit_stride = unit_stride && strides[k][0] == 1;
    aligned = aligned && unit_stride && sizes[0] % 8 == 0 && reinterpret_cast<uintptr_t>(data[k]) % 16 == 0;
    for (int d = 1; d < rank; ++d) aligned = aligned && strides[k][d] % 8 == 0;
  }
}

}  // namespace ft::detail
