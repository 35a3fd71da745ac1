// Elementwise kernels: out = formula(inputs...), with any strides and broadcasting. The formula is a struct
// whose operator() runs on both devices; map.cuh has the GPU's half.
#pragma once

#include <array>
#include <functional>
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
  int operands;
  int rank = 0;
  bool unit_stride = true;  // in dimension 0, for every operand
  bool aligned = true;      // and every row starts on 16 bytes and holds a multiple of 8 elements
  int64_t sizes[Shape::kMaxRank]{};
  int64_t strides[kMaxOperands][Shape::kMaxRank]{};
  void* data[kMaxOperands]{};
};

// Calls body(offsets, length) for each run of elements along dimension 0, on several threads. `offsets` is
// where each operand keeps the run's first element.
using RunBody = std::function<void(const int64_t* offsets, int64_t length)>;
void for_each_run(const Walk& walk, const RunBody& body);

// Applies a formula to contiguous arrays of float or double: out[j] = formula(in[0][j], in[1][j], ...).
template <class R>
using ArrayLoop = void (*)(const void* formula, R* out, const R* const* in, int64_t length);

// Runs such a loop over tensors of any layout and floating dtype. Strided and 16-bit elements pass through a
// small buffer, so a formula is compiled twice, and not once for each dtype and layout.
template <class R>
void map_on_cpu(const Walk& walk, DType dtype, ArrayLoop<R> loop, const void* formula);

// Copies operand 1 to operand 0, between any dtypes.
void convert_on_cpu(const Walk& walk, DType to, DType from);

template <class Formula, size_t N>
struct Map {
  Walk walk;
  DType dtype;
  Formula formula;

  template <class R, size_t... I>
  void run_on_cpu(std::index_sequence<I...> /*inputs*/) const {
    const ArrayLoop<R> loop = [](const void* shared, R* out, const R* const* in, int64_t length) {
      const Formula local = *static_cast<const Formula*>(shared);  // a copy that no store can alias
#pragma omp simd
      for (int64_t j = 0; j < length; ++j) out[j] = local(in[I][j]...);
    };
    map_on_cpu(walk, dtype, loop, &formula);
  }

  void cpu() const {
    constexpr std::make_index_sequence<N> kInputs;
    dtype == DType::f64 ? run_on_cpu<double>(kInputs) : run_on_cpu<float>(kInputs);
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
