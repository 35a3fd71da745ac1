// Elementwise kernels: out = formula(inputs...), with any strides and broadcasting. The formula is a struct
// whose operator() runs on both devices; map.cuh has the GPU's half.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "flashtape/core/kernel.h"

namespace ft::detail {

// The operands' layout, with dimensions merged wherever all of them allow. Operand 0 is the output, and
// dimension 0 the innermost.
struct Walk {
  static constexpr int kMaxOperands = 4;

  Walk(const Tensor& out, std::span<const Tensor> inputs);

  // Where each of the first N operands keeps the element with this row-major index.
  template <int N>
  FT_HOST_DEVICE void locate(int64_t index, int64_t (&offsets)[N]) const {
    for (int k = 0; k < N; ++k) offsets[k] = 0;
    FT_DO_NOT_UNROLL
    for (int d = 0; d < rank; ++d) {
      const int64_t outer = d + 1 == rank ? 0 : index / sizes[d];
      for (int k = 0; k < N; ++k) offsets[k] += (index - outer * sizes[d]) * strides[k][d];
      index = outer;
    }
  }

  int64_t count;
  int rank = 0;
  bool unit_stride = true;  // in dimension 0, for every operand
  bool aligned = true;      // and every row starts on 16 bytes and holds a multiple of 8 elements
  int64_t sizes[Shape::kMaxRank]{};
  int64_t strides[kMaxOperands][Shape::kMaxRank]{};
  void* data[kMaxOperands]{};
};

template <class Out, class In, class Formula, size_t... I>
void map_on_cpu(const Walk& walk, const Formula& shared, std::index_sequence<I...>) {
  parallel_for(walk.count, 1, [&](int64_t begin, int64_t end) {
    const Formula formula = shared;
    for (int64_t length = 0; begin < end; begin += length) {
      length = std::min(end - begin, walk.sizes[0] - begin % walk.sizes[0]);
      int64_t at[sizeof...(I) + 1];
      walk.locate(begin, at);
      Out* out = static_cast<Out*>(walk.data[0]) + at[0];
      [[maybe_unused]] const In* const in[]{static_cast<const In*>(walk.data[I + 1]) + at[I + 1]..., nullptr};
      if (walk.unit_stride) {
#pragma omp simd
        for (int64_t j = 0; j < length; ++j) out[j] = narrow<Out>(formula(widen(in[I][j])...));
      } else {
        for (int64_t j = 0; j < length; ++j) {
          out[j * walk.strides[0][0]] = narrow<Out>(formula(widen(in[I][j * walk.strides[I + 1][0]])...));
        }
      }
    }
  });
}

template <class Formula, size_t N>
struct Map {
  Walk walk;
  DType dtype;
  Formula formula;

  void cpu() const {
    dispatch_floating(dtype,
                      [&]<class T>() { map_on_cpu<T, T>(walk, formula, std::make_index_sequence<N>()); });
  }
  void cuda() const;
};

// All tensors share a floating dtype and a device. `out` may be one of the inputs.
template <class Formula, class... Inputs>
Tensor map_into(const Tensor& out, const Formula& formula, const Inputs&... inputs) {
  const std::array<Tensor, sizeof...(Inputs)> operands{inputs...};
  run(out.device(), Map<Formula, sizeof...(Inputs)>{Walk(out, operands), out.dtype(), formula});
  return out;
}

// Into a new tensor that is like the first input.
template <class Formula, class... Inputs>
Tensor map(const Formula& formula, const Tensor& first, const Inputs&... others) {
  return map_into(Tensor::like(first), formula, first, others...);
}

}  // namespace ft::detail
