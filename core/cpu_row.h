// The CPU's Row, as rows.h describes one.
#pragma once

#include "flashtape/core/cpu_vectors.h"

namespace ft::detail {

template <class T>
struct CpuRow {
  using R = Real<T>;
  // Whether it pays to keep a pass's results in the output for the next, and costs no precision.
  static constexpr bool kStoresBetweenPasses = std::is_same_v<T, R>;
  int64_t index;
  int width;

  bool leader() const { return true; }

  template <class F, class... In>
  R sum(F f, const In*... in) const {
    return reduce(std::plus<>(), 0, f, in...);
  }

  template <class F, class... In>
  R max(F f, const In*... in) const {
    return reduce([](auto a, auto b) { return b > a ? b : a; }, -kInfinity<R>, f, in...);
  }

  template <class Out, class F, class... In>
  void map(Out* out, F f, const In*... in) const {
#pragma omp simd
    for (int j = 0; j < width; ++j) out[j] = narrow<Out>(f(j, widen(in[j])...));
  }

 private:
  using Vector = cpu::Vector<R>;
  static constexpr int kLanes = cpu::kWidth<R>, kBlock = 128 * kLanes;

  // Combining in blocks keeps the rounding error of a long row small.
  template <class Combine, class F, class... In>
  R reduce(Combine combine, R none, F f, const In*... in) const {
    if (width < kLanes) {
      for (int j = 0; j < width; ++j) none = combine(none, R(f(j, widen(in[j])...)));
      return none;
    }
    // A vector of terms, of which those before `first` are left out.
    const auto terms = [&](int at, auto... first) {
      // A sum over one input is mostly arithmetic, under which the next row can come from memory.
      if constexpr (sizeof...(In) == 1 && std::is_same_v<Combine, std::plus<>>)
        (cpu::prefetch(in + at, width), ...);
      R lanes[kLanes];
      // Narrow stores would make the wide load below wait. GCC makes them of a plain copy, and of a loop that
      // widens its own inputs.
      [&](auto... widened) {
#pragma omp simd
        for (int l = 0; l < kLanes; ++l) {
          const R term = combine(none, R(f(at + l, widened[l]...)));
          lanes[l] = ((at + l >= first) && ...) ? term : none;
        }
      }(cpu::load_vector(in + at)...);
      return cpu::load_vector(lanes);
    };
    Vector total = Vector{} + none;
    int j = 0;
    while (j + 2 * kLanes <= width) {
      Vector even = Vector{} + none, odd = even;
      for (const int end = std::min(j + kBlock, width); j + 2 * kLanes <= end; j += 2 * kLanes)
        even = combine(even, terms(j)), odd = combine(odd, terms(j + kLanes));
      total = combine(total, combine(even, odd));
    }
    for (; j < width; j += kLanes) total = combine(total, terms(std::min(j, width - kLanes), j));
    return fold<kLanes / 2>(total, combine, std::make_index_sequence<kLanes>());
  }

  template <int kDistance, class Combine, size_t... L>
  static R fold(Vector x, Combine combine, std::index_sequence<L...> lanes) {
    x = combine(x, Vector(__builtin_shufflevector(x, x, (L ^ kDistance)...)));
    if constexpr (kDistance > 1) return fold<kDistance / 2>(x, combine, lanes);
    return x[0];
  }
};

}  // namespace ft::detail
