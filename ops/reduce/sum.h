// Sums over the middle dimension of dense [outer, length, inner] tensors, in a fixed order.
#pragma once

#include "flashtape/autograd/tape.h"
#include "flashtape/core/kernel.h"

namespace ft::detail {

// Sums `x` down to `shape`, which broadcasts to x's. If anything is summed, the result is in f32 (or f64).
// It is `into`, if that is given: a dense tensor of that shape and type.
Tensor sum_to(const Tensor& x, const Shape& shape, const Tensor& into = {});

// Adds the gradient of an input that its op broadcast.
void add_broadcast_grad(Backward& pass, int input, const Tensor& grad);

// A term reads kInputs tensors of one shape, and turns their elements in a row into what is summed.
template <class T>
struct PlainTerm {
  using Element = T;
  static constexpr int kInputs = 1;
  const T* in[kInputs];

  FT_HOST_DEVICE Real<T> operator()(int64_t /*row*/, Real<T> x, Real<T> /*same*/) const { return x; }
};

// A term with a pointer `stored`, to a tensor like its inputs, is written there in the same pass. That may
// be one of them.
template <class Term>
constexpr bool kStoresTerms = requires(Term term) {
  term.stored;
};

// out[o, p, i] = the sum of term(o, r, i) over the p-th run of `run` rows r. sum.cuh has the GPU's half.
template <class Term>
struct PartialSums {
  using R = Real<typename Term::Element>;
  int64_t outer, length, inner, run, runs;
  Term term;
  R* out;

  void cpu() const {
    parallel_for(outer * runs, run * inner, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) sum_run(task);
    });
  }
  void cuda() const;

  FT_HOST_DEVICE int64_t first_row(int64_t task) const { return task / runs * length + task % runs * run; }
  FT_HOST_DEVICE int64_t last_row(int64_t task) const {
    return math::min(first_row(task) + run, (task / runs + 1) * length);
  }

  void sum_run(int64_t task) const {
    const auto at = [term = term, inner = inner](int64_t row, int64_t i) {
      return term(row, widen(term.in[0][row * inner + i]),
                  widen(term.in[Term::kInputs - 1][row * inner + i]));
    };
    R* __restrict totals = out + task * inner;
    std::fill_n(totals, inner, R{0});
    const int64_t last = last_row(task);
    if constexpr (kStoresTerms<Term>) {
      for (int64_t row = first_row(task); row < last; ++row) {
        auto* stored = term.stored + row * inner;
#pragma omp simd
        for (int64_t i = 0; i < inner; ++i)
          totals[i] += widen(stored[i] = narrow<typename Term::Element>(at(row, i)));
      }
      return;
    }
    if (inner == 1) {
      R total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t row = first_row(task); row < last; ++row) total += at(row, 0);
      *totals = total;
      return;
    }
    for (int64_t row = first_row(task); row < last; ++row) {
#pragma omp simd
      for (int64_t i = 0; i < inner; ++i) totals[i] += at(row, i);
    }
  }
};

// Returns [outer, 1, inner]. Long sums go in stages, which spreads them over the device and limits rounding.
template <class Term>
Tensor sum_terms(Device device, int64_t outer, int64_t length, int64_t inner, const Term& term,
                 const Tensor& into = {}) {
  using R = Real<typename Term::Element>;
  const int64_t usual = std::max<int64_t>(128, 4096 / std::max<int64_t>(inner, 1));
  const int64_t run = length <= 4 * usual ? length : usual;
  const int64_t runs = run == length ? 1 : ceil_div(length, run);
  const Tensor out = runs == 1 && into.defined() ? into.reshape({outer, 1, inner})
                                                 : Tensor::empty({outer, runs, inner}, dtype_of<R>(), device);
  run_as<R>(device, PartialSums<Term>{outer, length, inner, run, runs, term, out.mutable_data<R>()});
  return runs == 1 ? out : sum_to(out, {outer, 1, inner}, into);
}

}  // namespace ft::detail
