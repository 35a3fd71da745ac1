#include "flashtape/ops/kv_cache/decode.h"

#include "flashtape/core/gpu.h"
#include "flashtape/ops/attention/merge.h"

namespace ft::detail {

namespace {

// Enough runs to go round the device's warps or threads about twice, but none so short that merging costs
// more.
int64_t runs_of_the_longest(const Problem& p, const std::vector<int>& lengths, int heads) {
  int64_t longest = 0, total = 0;
  for (const int length : lengths) {
    const int64_t seen = p.window.left < 0 ? length : std::min<int64_t>(length, p.window.left + 16);
    longest = std::max(longest, seen);
    total += seen * heads;
  }
  const int64_t runs = p.device == Device::cpu ? 2 * thread_count() : 32 * gpu::target().multiprocessors;
  return ceil_div(longest, round_up(std::max<int64_t>(total / runs, 64), 16));
}

// A multiprocessor holds two blocks, so they run in waves. Starting a block costs about as much as one
// sequence.
int sequences_of_a_team(const Problem& p) {
  if (p.rules.any() || p.rules.has_pattern || p.window.left >= 0) return 1;
  const auto cost = [&](int team) {
    return ceil_div(ceil_div<int64_t>(p.batch, team) * p.kv_heads, 2 * gpu::target().multiprocessors) *
           (team + 1);
  };
  int best = 1;
  for (int team = 2; team * p.group() <= TensorCoreDecode::kHeads; ++team)
    best = cost(team) < cost(best) ? team : best;
  return best;
}

}  // namespace

Tensor decode(const Problem& p, const Tensor& q, const Tensor& k, const Tensor& v, const CachePages& pages,
              const int32_t* positions, const std::vector<int>& lengths) {
  const bool tensor_cores = p.backend != Backend::tiled && (pages.dim | pages.value_dim) % 8 == 0;
  const int64_t runs = runs_of_the_longest(p, lengths, tensor_cores ? p.kv_heads : p.heads);
  const int64_t splits = tensor_cores ? ceil_div(runs, TensorCoreDecode::runs_of_a_split(p.dim)) : runs;

  const auto aligned = [](const Tensor& x) { return has_aligned_heads(x) ? x : x.clone(); };
  const Tensor queries = aligned(q), keys = aligned(k), values = aligned(v);
  const Tensor m = Tensor::empty({splits, p.batch, p.heads, 1}, accumulator_of(p.dtype), p.device);
  const DType o_dtype = tensor_cores && splits == 1 ? p.dtype : m.dtype();
  const AttentionState parts{Tensor::empty({splits, p.batch, 1, p.heads, pages.value_dim}, o_dtype, p.device),
                             m, Tensor::like(m)};
  DecodeCall call{
      {p, strided(queries), strided(keys), strided(values)}, pages, positions, static_cast<int>(splits)};
  call.o.data = parts.o.mutable_raw();
  call.m = parts.m.mutable_raw();
  call.l = parts.l.mutable_raw();
  if (tensor_cores) {
    run(p.device, TensorCoreDecode{call, splits == 1 ? sequences_of_a_team(p) : 1});
  } else {
    move_tokens(pages, k, v, {positions});
    dispatch_floating(p.dtype, [&]<class T>() {
      for_each_row(parts.o, DecodeRun<T>{call}, ceil_div<int64_t>(std::ranges::max(lengths), splits));
    });
  }
  return merge_stacked(parts).o.to(p.dtype);
}

}  // namespace ft::detail
