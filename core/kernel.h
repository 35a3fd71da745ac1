// How kernels are launched. A kernel is a struct of arguments with a cpu() and a cuda() method.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "flashtape/core/scalar.h"
#include "flashtape/core/tensor.h"

namespace ft::detail {

constexpr bool kBuiltWithCuda = FLASHTAPE_WITH_CUDA;

// Every kernel starts here.
template <class Kernel>
void run(Device device, const Kernel& kernel) {
  if (dry_run()) return;
  if (device == Device::cpu) {
    if constexpr (requires { kernel.cpu(); }) return kernel.cpu();
    fail("a kernel for the GPU was given tensors on the CPU");
  } else if constexpr (kBuiltWithCuda) {
    kernel.cuda();
  }
}

template <class Int>
FT_HOST_DEVICE constexpr Int ceil_div(Int a, std::type_identity_t<Int> b) {
  return (a + b - 1) / b;
}

template <class Int>
FT_HOST_DEVICE constexpr Int round_up(Int a, std::type_identity_t<Int> b) {
  return ceil_div(a, b) * b;
}

// Calls f<T>() with the dtype's element type.
template <class F>
void dispatch_floating(DType dtype, F&& f) {
  switch (dtype) {
    case DType::f32: return f.template operator()<float>();
    case DType::bf16: return f.template operator()<BFloat16>();
    case DType::f16: return f.template operator()<Float16>();
    case DType::f64: return f.template operator()<double>();
    default: fail("expected a floating dtype, got ", dtype);
  }
}

template <class F>
void dispatch(DType dtype, F&& f) {
  if (dtype == DType::i32) return f.template operator()<int32_t>();
  if (dtype == DType::boolean) return f.template operator()<bool>();
  dispatch_floating(dtype, f);
}

// Splits [0, count) into one range for each thread and calls body(begin, end), which must not throw.
// `cost` is the elements that an item touches: too little work stays on this thread.
void parallel_for(int64_t count, int64_t cost, void (*call)(const void*, int64_t, int64_t), const void* body);

template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  const auto call = [](const void* f, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(f))(begin, end);
  };
  parallel_for(count, cost, call, &body);
}

// Calls body(task, thread) for each task in [0, count). Threads take the tasks in order, as they become free,
// and `thread` is under thread_count(). If tasks throw, this throws the error of the first of them.
void parallel_tasks(int64_t count, const std::function<void(int64_t task, int thread)>& body);

// Runs jobs of which none writes what another reads or writes. In a CUDA graph they become branches, so that
// small kernels fill the multiprocessors that others leave idle. Anywhere else they run in turn.
void side_by_side(Device device, const std::vector<std::function<void()>>& jobs);

// Dense is contiguous and starting on 16 bytes, as wide accesses need.
inline bool is_dense(const Tensor& x) {
  return x.is_contiguous() && reinterpret_cast<uintptr_t>(x.raw()) % 16 == 0;
}
inline Tensor dense(const Tensor& x) { return is_dense(x) ? x : x.clone(); }

// Calls formula(i) for each i in [0, count), in any order. each.cuh has the GPU's half.
template <class Formula>
struct Each {
  int64_t count;
  Formula formula;

  void cpu() const {
    parallel_for(count, 4, [&](int64_t begin, int64_t end) {
      const Formula local = formula;  // a copy that no store can alias
#pragma GCC ivdep
      for (int64_t i = begin; i < end; ++i) local(i);
    });
  }
  void cuda() const;
};

// Runs a kernel that is instantiated for element type T. The GPU has no f64 tensors, so no such kernels.
template <class T, class Kernel>
void run_as(Device device, const Kernel& kernel) {
  if constexpr (std::is_same_v<T, double>) {
    if (!dry_run()) kernel.cpu();
  } else {
    run(device, kernel);
  }
}

}  // namespace ft::detail

// In a .cu file: compiles Engine<Formula<T>> for each floating type of the GPU.
#define FT_INSTANTIATE_FOR_GPU(Engine, Formula)          \
  template void Engine<Formula<float>>::cuda() const;    \
  template void Engine<Formula<BFloat16>>::cuda() const; \
  template void Engine<Formula<Float16>>::cuda() const
