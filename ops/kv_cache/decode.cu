// A block has one KV head of a team of neighbouring sequences, or one split of that of a single sequence. All
// of their query heads that share the KV head are the rows of the products. So a page is read once, also if
// several of the team share it, as replies to one prompt do. The warps take the tiles of keys in turn.
// Each asks for its next tile to come into L2 while it works on one.
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/attention/merge.h"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/kv_cache/decode.h"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::ampere;

constexpr int kKeys = 16;  // which never cross a page
constexpr int kHeads = TensorCoreDecode::kHeads;

// What a block works on. Its rows are the heads of the team's first member, then those of the second, and so
// on.
struct DecodePlace {
  __device__ DecodePlace(const DecodeCall& call, int team) {
    const unsigned head_tiles = ceil_div(call.group(), kHeads), index = blockIdx.x / head_tiles;
    const unsigned teams = ceil_div(call.batch, team);
    const int first_in_group = blockIdx.x % head_tiles * kHeads;
    kv_head = index % call.kv_heads;
    b = index / call.kv_heads % teams * team;
    members = min(team, call.batch - b);
    split = index / call.kv_heads / teams;
    head = kv_head * call.group() + first_in_group;
    heads = min(kHeads, call.group() - first_in_group);
  }

  __device__ int rows() const { return members * heads; }
  // Rows past the last one stand for that one again.
  __device__ int sequence_of(int row) const { return b + min(row, rows() - 1) / heads; }
  __device__ int head_of(int row) const { return head + min(row, rows() - 1) % heads; }

  int b, members, split, kv_head, head, heads;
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

// A tile of keys, and the neighbours in the team that have it.
struct KeyTile {
  int key;
  int64_t row;       // of the pages
  int b, position;   // of the first of them
  Range query_rows;  // theirs
};

// One warp's part of the attention.
template <class T, int D>
struct DecodeWarp {
  const DecodeCall& call;
  const DecodePlace& place;
  RunMemory<T, D>& memory;
  float scale;
  Operand<kHeads, D> q{};
  Accumulator<kHeads, D> o{};
  OnlineSoftmax<kHeads> softmax{};
  bool has_started = false;
  int first_seen = 0;  // key, which is alike in a team

  __device__ int own_head(int r) const { return place.head_of(8 * r + lane_row()); }

  // The positions, the page table and the earlier tokens are there before the step's first kernel, so a warp
  // asks for its first tile before it calls this.
  __device__ void start() {
    has_started = true;
    await_earlier_kernels();
    unrolled<2>([&](int r) {
      const T* from = call.q.at<T>(place.sequence_of(8 * r + lane_row()), 0, own_head(r)) + lane_column();
      unrolled<D / 8>([&](int n) {
        q.pair(r, n) = 8 * n < call.q.size ? *reinterpret_cast<const uint32_t*>(from + 8 * n) : 0;
      });
    });
  }

  // Starts to copy the tile's earlier tokens.
  __device__ void start_copies(const KeyTile& tile) {
    __syncwarp();
    memory.tiles.k.template load<32>(call.pages.key<T>(tile.row), call.k.size, tile.position - tile.key,
                                     call.k.size);
    memory.tiles.v.template load<32>(call.pages.value<T>(tile.row), call.v.size, tile.position - tile.key,
                                     call.v.size);
  }

  // If the tile has the new token, each lane brings 8 of its elements of k and of v to the page and to the
  // tile.
  __device__ void finish_copies(const KeyTile& tile) {
    auto& [k, v] = memory.tiles;
    const int earlier = tile.position - tile.key, column = 8 * lane();
    const auto has = [&](const Strided& x) { return earlier < kKeys && column < x.size; };
    const auto read = [&](const Strided& x) {
      return has(x) ? *reinterpret_cast<const uint4*>(x.at<T>(tile.b, 0, place.kv_head) + column) : uint4{};
    };
    const uint4 new_key = read(call.k), new_value = read(call.v);
    await_copies_of_warp();
    const auto put = [&](T* page, Tile<T, kKeys, D>& shared, const uint4& eight) {
      *reinterpret_cast<uint4*>(page + column) = eight;
      *reinterpret_cast<uint4*>(&shared.bytes[earlier][2 * column ^ swizzle<2 * D>(earlier)]) = eight;
    };
    if (has(call.k)) put(call.pages.key<T>(tile.row + earlier), k, new_key);
    if (has(call.v)) put(call.pages.value<T>(tile.row + earlier), v, new_value);
    __syncwarp();
  }

  // Meanwhile, the tile at `next_row` comes into L2, unless that is negative.
  __device__ void attend(const KeyTile& tile, int64_t next_row) {
    auto& [k, v] = memory.tiles;
    const int own = tile.key + lane() % kKeys;  // Two lanes look after each key.
    const bool is_seen =
        first_seen <= own && own <= tile.position && call.rules.pattern_keeps(tile.b, tile.position, own);
    const unsigned kept = __ballot_sync(~0U, is_seen);
    if (kept == 0 && tile.position >= tile.key + kKeys) return;
    start_copies(tile);
    unrolled<D / 64>([&](int i) {
      const int at = 64 * (kKeys * i + lane() % kKeys), size = lane() < kKeys ? call.k.size : call.v.size;
      const T* next = lane() < kKeys ? call.pages.key<T>(next_row) : call.pages.value<T>(next_row);
      if (next_row >= 0 && at < kKeys * size) prefetch_to_l2(next + at);
    });
    if (!has_started) start();
    finish_copies(tile);
    if (kept != ~0U) {  // A hidden value may be NaN.
      auto* half = reinterpret_cast<uint4*>(v.bytes[lane() % kKeys] + lane() / kKeys * D);
      for (int i = 0; !is_seen && own <= tile.position && i < D / 16; ++i) half[i] = {};
      __syncwarp();
    }
    Accumulator<kHeads, kKeys> s{};
    multiply<T, D>(s, q, k.view().t());
    s.scale(scale);
    if (call.rules.any()) {
      s.each([&](float& x, int r, int c) {
        x = call.rules.of(tile.b, own_head(r), tile.position).score(x, 0, tile.key + c + lane_column());
      });
    }
    s.each([&](float& x, int r, int c) {
      x = (kept >> (c + lane_column()) & 1) != 0 && tile.query_rows.contains(8 * r + lane_row())
              ? x
              : -kInfinity<float>;
    });
    if (float factors[2]; softmax.follow_maximum(s, 1, factors)) o.scale_rows(factors);
    softmax.add(softmax.exponentiate(s, 1));
    multiply<T, kKeys>(o, s.template rounded<T>(), v.view());
  }

  // Each of the first lanes follows a member's pages. A member that has the same page as the one before it
  // joins that one's tile.
  __device__ void attend_to_own_tiles() {
    const int b = place.b + min(lane(), place.members - 1), position = call.positions[b];
    first_seen = call.scores_at(position).columns_of(0).begin;
    const int first_tile = first_seen / kKeys * kKeys;
    const int longest = __reduce_max_sync(~0U, position) + 1, stride = blockDim.y * kKeys;
    const int length = round_up(ceil_div(longest - first_tile, call.splits), kKeys);
    const int begin = first_tile + place.split * length, last = min(longest, begin + length) - 1;
    const int first = begin + threadIdx.y * kKeys;
    const auto row_at = [&](int key) { return key <= last ? call.pages.row(b, key, place.kv_head) : -1; };
    int64_t next_row = row_at(first);
    if (call.rules.has_pattern || call.rules.sinks != nullptr) start();
    if (place.split == 0 && threadIdx.y == 0 && call.rules.sinks != nullptr)
      softmax.start_from_sinks([&](int r) { return call.rules.sink(own_head(r)); });

    for (int key = first; key <= last; key += stride) {
      const int64_t row = next_row;
      next_row = row_at(key + stride);
      const bool has_tile = lane() < place.members && key <= position, is_past = key + kKeys <= position;
      const int64_t row_before = __shfl_up_sync(~0U, has_tile && is_past ? row : -1, 1);
      const bool joins = lane() > 0 && has_tile && is_past && row == row_before;
      const unsigned joining = __ballot_sync(~0U, joins);
      for (unsigned left = __ballot_sync(~0U, has_tile && !joins); left != 0; left &= left - 1) {
        const int member = __ffs(left) - 1, end = member + __ffs(~(joining >> (member + 1)));
        const unsigned later = left & (left - 1);
        attend({key,
                __shfl_sync(~0U, row, member),
                place.b + member,
                __shfl_sync(~0U, position, member),
                {member * place.heads, end * place.heads}},
               __shfl_sync(~0U, later != 0 ? row : next_row, later != 0 ? __ffs(later) - 1 : 0));
      }
    }
  }

  __device__ void leave_result() {
    float factors[2];
    if (!has_started) await_earlier_kernels();
    __syncwarp();
    softmax.finish(memory.result, 0, place.rows(), 1, factors);
    o.each([&](float& x, int r, int c) {
      if (const int row = 8 * r + lane_row(); row < place.rows())
        memory.result.o[row][c + lane_column()] = x * factors[r];
    });
  }
};

template <class T, int D, int kRuns>
__device__ void merge_runs(const DecodeCall& call, const DecodePlace& place,
                           const RunMemory<T, D> (&runs)[kRuns]) {
  constexpr int kStride = sizeof(runs[0]) / sizeof(float);
  const auto& first = runs[0].result;
  for (int index = 32 * threadIdx.y + lane(); index < place.rows() * D; index += 32 * kRuns) {
    const int row = index / D, d = index % D;
    if (d >= call.v.size) continue;
    const auto [o, m, l] =
        merge_element(kRuns, &first.o[row][d], kStride, &first.m[row], &first.l[row], kStride);
    const int64_t head =
        (int64_t{place.split} * call.batch + place.sequence_of(row)) * call.heads + place.head_of(row);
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
    decode_kernel(const __grid_constant__ DecodeCall call, float scale, int team) {
  __shared__ RunMemory<T, D> runs[kRuns];
  const DecodePlace place(call, team);
  DecodeWarp<T, D> warp{call, place, runs[threadIdx.y], scale};
  warp.attend_to_own_tiles();
  warp.leave_result();
  __syncthreads();
  merge_runs(call, place, runs);
}

}  // namespace

void TensorCoreDecode::cuda() const {
  const int64_t blocks =
      int64_t{call.splits} * ceil_div(call.batch, team) * call.kv_heads * ceil_div(call.group(), kHeads);
  dispatch_kernel<64, 128, 256>(call, [&]<class T, int D>() {
    constexpr int kRuns = runs_of_a_split(D);
    launch_early(decode_kernel<T, D, kRuns>, {blocks, dim3(32, kRuns)}, call, float(call.scale), team);
  });
}

FT_INSTANTIATE_FOR_GPU(Rows, DecodeRun);

}  // namespace ft::detail
