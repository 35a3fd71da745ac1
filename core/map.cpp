#include "flashtape/core/map.h"

namespace ft::detail {
namespace {

// Converts `length` elements. A stride of 1 has a loop of its own, which vectorises.
template <class To, class From>
[[gnu::noinline]] void convert(To* to, int64_t to_stride, const From* from, int64_t from_stride,
                               int64_t length) {
  if (to_stride == 1 && from_stride == 1) {
#pragma omp simd
    for (int64_t j = 0; j < length; ++j) to[j] = narrow<To>(widen(from[j]));
  } else {
    for (int64_t j = 0; j < length; ++j) to[j * to_stride] = narrow<To>(widen(from[j * from_stride]));
  }
}

// One run of tensors with elements of type T.
template <class T>
void map_run(const Walk& walk, const int64_t* offsets, int64_t length, ArrayLoop<Real<T>> loop,
             const void* formula) {
  using R = Real<T>;
  constexpr int64_t kBufferLength = 512;
  alignas(64) R buffers[Walk::kMaxOperands][kBufferLength];
  const int64_t most = std::is_same_v<T, R> && walk.unit_stride ? length : kBufferLength;
  for (int64_t first = 0; first < length; first += most) {
    const int64_t count = std::min(most, length - first);
    T* stored[Walk::kMaxOperands]{};
    R* arrays[Walk::kMaxOperands]{};
    for (int k = 0; k < walk.operands; ++k) {
      const int64_t stride = walk.strides[k][0];
      stored[k] = static_cast<T*>(walk.data[k]) + offsets[k] + first * stride;
      const bool in_place = std::is_same_v<T, R> && stride == 1;
      arrays[k] = in_place ? reinterpret_cast<R*>(stored[k]) : buffers[k];
      if (k > 0 && !in_place) convert(buffers[k], 1, stored[k], stride, count);
    }
    loop(formula, arrays[0], arrays + 1, count);
    if (arrays[0] == buffers[0]) convert(stored[0], walk.strides[0][0], buffers[0], 1, count);
  }
}

}  // namespace

Walk::Walk(const Tensor& out, std::span<const Tensor> inputs)
    : count(out.numel()), operands(static_cast<int>(inputs.size()) + 1) {
  std::array<Shape, kMaxOperands> given{out.strides()};
  data[0] = out.mutable_raw();
  for (int k = 1; k < operands; ++k) {
    given.at(k) = inputs[k - 1].broadcast_to(out.shape()).strides();
    data[k] = const_cast<void*>(inputs[k - 1].raw());
  }
  for (int d = out.rank() - 1; d >= 0; --d) {
    if (out.dim(d) == 1) continue;
    bool continues = rank > 0;
    for (int k = 0; continues && k < operands; ++k) {
      continues = given[k][d] == strides[k][rank - 1] * sizes[rank - 1];
    }
    if (continues) {
      sizes[rank - 1] *= out.dim(d);
    } else {
      for (int k = 0; k < operands; ++k) strides[k][rank] = given[k][d];
      sizes[rank++] = out.dim(d);
    }
  }
  if (rank == 0) sizes[rank++] = 1;

  for (int k = 0; k < operands; ++k) {
    unit_stride = unit_stride && strides[k][0] == 1;
    aligned = aligned && unit_stride && sizes[0] % 8 == 0 && reinterpret_cast<uintptr_t>(data[k]) % 16 == 0;
    for (int d = 1; d < rank; ++d) aligned = aligned && strides[k][d] % 8 == 0;
  }
}

void for_each_run(const Walk& walk, const RunBody& body) {
  parallel_for(walk.count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t length = 0; begin < end; begin += length) {
      length = std::min(end - begin, walk.sizes[0] - begin % walk.sizes[0]);
      int64_t offsets[Walk::kMaxOperands];
      walk.locate(begin, offsets);
      body(offsets, length);
    }
  });
}

template <class R>
void map_on_cpu(const Walk& walk, DType dtype, ArrayLoop<R> loop, const void* formula) {
  dispatch_floating(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Real<T>, R>) {
      for_each_run(walk, [&](const int64_t* offsets, int64_t length) {
        map_run<T>(walk, offsets, length, loop, formula);
      });
    }
  });
}
template void map_on_cpu(const Walk&, DType, ArrayLoop<float>, const void*);
template void map_on_cpu(const Walk&, DType, ArrayLoop<double>, const void*);

void convert_on_cpu(const Walk& walk, DType to, DType from) {
  dispatch(to, [&]<class To>() {
    dispatch(from, [&]<class From>() {
      for_each_run(walk, [&](const int64_t* offsets, int64_t length) {
        convert(static_cast<To*>(walk.data[0]) + offsets[0], walk.strides[0][0],
                static_cast<const From*>(walk.data[1]) + offsets[1], walk.strides[1][0], length);
      });
    });
  });
}

}  // namespace ft::detail
