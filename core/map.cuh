#pragma once

#include "flashtape/core/gpu.cuh"
#include "flashtape/core/map.h"

namespace ft::detail {

// A thread takes V neighbouring elements.
template <class Out, class In, int V, class Formula, size_t... I>
__global__ void map_kernel(const __grid_constant__ Walk walk, Formula formula, std::index_sequence<I...>) {
  gpu::await_earlier_kernels();
  const int64_t index = gpu::global_thread() * V;
  if (index >= walk.count) return;
  int64_t at[sizeof...(I) + 1];
  walk.locate(index, at);
  [[maybe_unused]] const Pack<In, V> in[]{load<V>(static_cast<const In*>(walk.data[I + 1]) + at[I + 1])...,
                                          {}};
  Pack<Out, V> out;
#pragma unroll
  for (int j = 0; j < V; ++j) out.at[j] = narrow<Out>(formula(widen(in[I].at[j])...));
  store(static_cast<Out*>(walk.data[0]) + at[0], out);
}

template <class Out, class In, int V, class Formula, size_t... I>
void map_on_gpu(const Walk& walk, const Formula& formula, std::index_sequence<I...> inputs) {
  gpu::launch_early(map_kernel<Out, In, V, Formula, I...>, gpu::threads_for(walk.count / V), walk, formula,
                    inputs);
}

template <class Formula, size_t N>
void Map<Formula, N>::cuda() const {
  gpu::dispatch_packed(dtype, walk.aligned, [&]<class T, int V>() {
    map_on_gpu<T, T, V>(walk, formula, std::make_index_sequence<N>());
  });
}

}  // namespace ft::detail
