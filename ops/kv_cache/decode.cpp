#include "flashtape/ops/kv_cache/decode.h"

#include "flashtape/core/gpu.h"
#include "flashtape/ops/attention/merge.h"

namespace ft::detail {

Tensor decode(const Problem& p, const Tensor& q, const CachePages& pages, const int32_t* positions,
              const std::vector<int>& lengths) {
  const bool tensor_cores = p.backend != Backend::tiled && p.dim % 8 == 0;
  int64_t longest = 0, total = 0;
  for (const int length : lengths) {
    const int64_t seen = p.window.left < 0 ? length : std::min<int64_t>(length, p.window.left + 16);
    longest = std::max(longest, seen);
    total += seen * (tensor_cores ? p.kv_heads : p.heads);
  }
  // Enough runs to go round the device's warps or threads about twice, but none so short that merging costs
  // more.
  const int64_t runs = p.device == Device::cpu ? 2 * thread_count() : 32 * gpu::target().multiprocessors;
  const int64_t run =
      round_up(std::clamp<int64_t>(total / runs, std::min<int64_t>(64, longest), longest), 16);
  const int64_t splits = ceil_div(longest, run);

  const Tensor queries = dense(q);
  const Tensor m = Tensor::empty({splits, p.batch, p.heads, 1}, accumulator_of(p.dtype), p.device);
  const AttentionState parts{Tensor::empty({splits, p.batch, 1, p.heads, p.dim}, m.dtype(), p.device), m,
                             Tensor::like(m)};
  DecodeCall call{{p}, pages, positions, static_cast<int>(splits), static_cast<int>(run)};
  call.q = strided(queries);
  call.o.data = parts.o.mutable_raw();
  call.m = parts.m.mutable_raw();
  call.l = parts.l.mutable_raw();
  if (tensor_cores) {
    detail::run(p.device, TensorCoreDecode{call});
  } else {
    dispatch_floating(p.dtype, [&]<class T>() { for_each_row(parts.o, DecodeRun<T>{call}, run); });
  }
  return merge_stacked(parts).o.to(p.dtype);
}

}  // namespace ft::detail
