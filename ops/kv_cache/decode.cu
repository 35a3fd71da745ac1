// A block has one split of one KV head, and each of its warps has one run of those keys. The query heads that
// share the KV head are the rows of the products, so the cache is read once. Nothing is pipelined: many
// resident warps keep enough copies in flight.
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/attention/merge.h"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/kv_cache/decode.h"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::ampere;

constexpr int kKeys = 16;   // which never cross a page
constexpr int kHeads = 16;  // of q, at most, in a block

// What a block works on.
struct DecodePlace {
  __device__ explicit DecodePlace(const DecodeCall& call) {
    const unsigned head_tiles = ceil_div(call.group(), kHeads), index = blockIdx.x / head_tiles;
    const int first_in_group = blockIdx.x % head_tiles * kHeads;
    kv_head = index % call.kv_heads;
    b = index / call.kv_heads % call.batch;
    split = index / call.kv_heads / call.batch;
    head = kv_head * call.group() + first_in_group;
    heads = min(kHeads, call.group() - first_in_group);
  }

  int b, split, kv_head, head, heads;
};

// A warp's shared memory: its tiles while it runs, and then its result.
template <class T, int D>
union RunMemory {
  struct {
    Tile<T, kKeys, D> k, v;
  } tiles;
  struct {
    float o[kHeads][D], m[kHeads], l[kHeads];
  } result;
};

// A lane copies 8 elements of k and of v.
template <class T>
__device__ void store_new_token(const DecodeCall& call, const DecodePlace& place, int position) {
  const int column = 8 * lane();
  const int64_t row = call.pages.row(place.b, position, place.kv_head);
  const auto copy = [&](T* to, const Strided& from) {
    if (column < from.size) store(to + column, load<8>(from.at<T>(place.b, 0, place.kv_head) + column));
  };
  copy(call.pages.key<T>(row), call.k);
  copy(call.pages.value<T>(row), call.v);
}

// A few blocks would each wait for memory once for every tile, so they bring their first ones into L2.
template <class T>
__device__ void prefetch_keys(const DecodeCall& call, const DecodePlace& place, Range keys) {
  constexpr int kFewBlocks = 256, kTiles = 4;
  for (int key = keys.begin; gridDim.x <= kFewBlocks && key < min(keys.end, keys.begin + kTiles * kKeys);
       key += kKeys) {
    const int64_t row = call.pages.row(place.b, key, place.kv_head);
    prefetch(call.pages.key<T>(row), kKeys * call.k.size);
    prefetch(call.pages.value<T>(row), kKeys * call.v.size);
  }
}

// The positions and the page table come from the host, and not from a kernel, so they can be read early.
template <class T, int D>
__device__ void attend_to_run(const DecodeCall& call, const DecodePlace& place, float scale,
                              RunMemory<T, D>& memory) {
  auto& [k, v] = memory.tiles;
  const BandedMatrix scores = call.scores(place.b);
  const int run = place.split * blockDim.y + threadIdx.y;
  const Range keys = call.keys_of(scores, run, call.splits * blockDim.y);
  const Range seen = scores.columns_of(0);
  int64_t at = keys.size() > 0 ? call.pages.row(place.b, keys.begin, place.kv_head) : 0;
  prefetch_keys<T>(call, place, keys);
  await_earlier_kernels();
  k.template load<32>(call.q.at<T>(place.b, 0, place.head), call.q.head, place.heads, call.q.size);
  if (keys.contains(scores.columns - 1)) store_new_token<T>(call, place, scores.columns - 1);
  await_copies_of_warp();
  Operand<kHeads, D> q;
  unrolled<D / 16>([&](int d) { k.view().left(0, d, q.block[0][d]); });

  Accumulator<kHeads, D> o{};
  OnlineSoftmax<kHeads> softmax;
  float factors[2];
  const auto head_of = [&](int r) { return place.head + min(8 * r + lane_row(), place.heads - 1); };
  const auto rules_of = [&](int r) { return call.rules.of(place.b, head_of(r), scores.columns - 1); };
  if (run == 0 && call.rules.sinks != nullptr)
    softmax.start_from_sinks([&](int r) { return call.rules.sink(head_of(r)); });
  for (int key = keys.begin; key < keys.end; key += kKeys) {
    __syncwarp();
    const int own = key + lane() % kKeys;  // Two lanes look after each key.
    const bool is_seen = seen.contains(own) && call.rules.pattern_keeps(place.b, scores.columns - 1, own);
    const unsigned kept = __ballot_sync(~0U, is_seen);
    if (kept != 0) {
      k.template load<32>(call.pages.key<T>(at), call.k.size, keys.end - key, call.k.size);
      v.template load<32>(call.pages.value<T>(at), call.v.size, keys.end - key, call.v.size);
    }
    if (key + kKeys < keys.end) at = call.pages.row(place.b, key + kKeys, place.kv_head);
    if (kept == 0) continue;
    await_copies_of_warp();
    if (kept != ~0U) {  // A hidden value may be NaN.
      auto* half = reinterpret_cast<uint4*>(v.bytes[lane() % kKeys] + lane() / kKeys * D);
      for (int i = 0; !is_seen && i < D / 16; ++i) half[i] = {};
      __syncwarp();
    }
    Accumulator<kHeads, kKeys> s{};
    multiply<T, D>(s, q, k.view().t());
    s.scale(scale);
    if (call.rules.any())
      s.each([&](float& x, int r, int c) { x = rules_of(r).score(x, 0, key + c + lane_column()); });
    s.each([&](float& x, int, int c) { x = (kept >> (c + lane_column()) & 1) != 0 ? x : -kInfinity<float>; });
    if (softmax.follow_maximum(s, 1, factors)) o.scale_rows(factors);
    softmax.add(softmax.exponentiate(s, 1));
    multiply<T, kKeys>(o, s.template rounded<T>(), v.view());
  }

  __syncwarp();
  softmax.finish(memory.result, 0, place.heads, 1, factors);
  o.each([&](float& x, int r, int c) {
    if (const int row = 8 * r + lane_row(); row < place.heads)
      memory.result.o[row][c + lane_column()] = x * factors[r];
  });
}

template <class T, int D, int kRuns>
__device__ void merge_runs(const DecodeCall& call, const DecodePlace& place,
                           const RunMemory<T, D> (&runs)[kRuns]) {
  constexpr int kStride = sizeof(runs[0]) / sizeof(float);
  const auto& first = runs[0].result;
  for (int index = 32 * threadIdx.y + lane(); index < place.heads * D; index += 32 * kRuns) {
    const int row = index / D, d = index % D;
    if (d >= call.v.size) continue;
    const auto [o, m, l] =
        merge_element(kRuns, &first.o[row][d], kStride, &first.m[row], &first.l[row], kStride);
    const int64_t head = (int64_t{place.split} * call.batch + place.b) * call.heads + place.head + row;
    if (call.splits == 1) {
      static_cast<T*>(call.o.data)[head * call.v.size + d] = narrow<T>(o);
    } else {
      static_cast<float*>(call.o.data)[head * call.v.size + d] = o;
      if (d == 0) static_cast<float*>(call.m)[head] = m, static_cast<float*>(call.l)[head] = l;
    }
  }
}

template <class T, int D, int kRuns>
__global__ void __launch_bounds__(32 * kRuns)
    decode_kernel(const __grid_constant__ DecodeCall call, float scale) {
  __shared__ RunMemory<T, D> runs[kRuns];
  const DecodePlace place(call);
  attend_to_run(call, place, scale, runs[threadIdx.y]);
  __syncthreads();
  merge_runs(call, place, runs);
}

}  // namespace

void TensorCoreDecode::cuda() const {
  const int64_t blocks = int64_t{call.splits} * call.batch * call.kv_heads * ceil_div(call.group(), kHeads);
  dispatch_kernel<64, 128, 256>(call, [&]<class T, int D>() {
    constexpr int kRuns = runs_of_a_split(D);
    launch_early(decode_kernel<T, D, kRuns>, {blocks, dim3(32, kRuns)}, call, float(call.scale));
  });
}

FT_INSTANTIATE_FOR_GPU(Rows, DecodeRun);

}  // namespace ft::detail
