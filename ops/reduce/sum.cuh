#pragma once

#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/reduce/sum.h"

namespace ft::detail {

// 256 threads: x across the columns, V each, and y down the run's rows.
template <int V, class Term>
__global__ void partial_sums_kernel(PartialSums<Term> sums, unsigned column_blocks) {
  gpu::await_earlier_kernels();
  const int64_t task = gpu::block_from_last() / column_blocks;
  const int64_t column = (int64_t{blockIdx.x % column_blocks} * blockDim.x + threadIdx.x) * V;
  const int64_t last = column < sums.inner ? sums.last_row(task) : 0;
  float totals[V] = {};
#pragma unroll 4
  for (int64_t row = sums.first_row(task) + threadIdx.y; row < last; row += blockDim.y) {
    const auto a = load<V>(sums.term.in[0] + row * sums.inner + column);
    const auto b = load<V>(sums.term.in[Term::kInputs - 1] + row * sums.inner + column);
    Pack<typename Term::Element, V> rounded;
    for (int i = 0; i < V; ++i) {
      const float term = sums.term(row, widen(a.at[i]), widen(b.at[i]));
      totals[i] += term;
      rounded.at[i] = narrow<typename Term::Element>(term);
    }
    if constexpr (kStoresTerms<Term>) store(sums.term.stored + row * sums.inner + column, rounded);
  }

  __shared__ float partial[V][256];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = 128; half >= blockDim.x; half /= 2) {  // the upper half hands its totals to the lower
    if (half <= thread && thread < 2 * half) {
      for (int i = 0; i < V; ++i) partial[i][thread] = totals[i];
    }
    __syncthreads();
    if (thread < half) {
      for (int i = 0; i < V; ++i) totals[i] += partial[i][thread + half];
    }
  }
  if (threadIdx.y == 0 && column < sums.inner) {
    for (int i = 0; i < V; ++i) sums.out[task * sums.inner + column + i] = totals[i];
  }
}

template <class Term>
void PartialSums<Term>::cuda() const {
  constexpr int kWide = kPackSize<typename Term::Element>;
  const bool wide = inner % kWide == 0;
  const int64_t packs = wide ? inner / kWide : inner;
  unsigned across = 1;
  const unsigned widest = outer * runs * packs < 2048 ? 2 : 16;  // a small sum is spread over more blocks
  while (across < widest && across < packs) across *= 2;
  const int64_t column_blocks = ceil_div(packs, across);
  gpu::launch_early(wide ? partial_sums_kernel<kWide, Term> : partial_sums_kernel<1, Term>,
                    {outer * runs * column_blocks, dim3(across, 256 / across)}, *this,
                    unsigned(column_blocks));
}

}  // namespace ft::detail
