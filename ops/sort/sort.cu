#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "flashtape/core/each.cuh"
#include "flashtape/ops/sort/kernels.h"

namespace ft::detail {
namespace {

using gpu::unrolled;

// T is the values' type, or uint64_t for keys.
template <class T>
struct Keys {
  const T* elements;
  int64_t count;
  int length;
  bool descending;

  __device__ T read(int64_t row, int j) const { return elements[row * length + j]; }
  __device__ uint64_t key_of(T element, int j) const {
    if constexpr (std::is_same_v<T, uint64_t>) {
      return element;
    } else {
      return uint64_t{rank_of(element, descending)} << 32 | unsigned(j);
    }
  }
  __device__ uint64_t at(int64_t row, int j) const { return key_of(read(row, j), j); }
};

template <class F>
void with_keys(const KeyRows& rows, F use) {
  const auto as = [&]<class T>() {
    if constexpr (!std::is_same_v<T, double> && !std::is_same_v<T, bool>)
      use(Keys<T>{static_cast<const T*>(rows.elements.raw()), rows.count(), int(rows.length()),
                  rows.descending});
  };
  rows.elements.rank() == 3 ? as.template operator()<uint64_t>() : dispatch(rows.elements.dtype(), as);
}

constexpr int kRanksOfLane = 32;

// A block holds the ranks of one piece in its registers, 1,024 neighbours to a warp. It finds the k-th
// smallest bit by bit, by counting those below a trial.
template <class T>
__global__ void __launch_bounds__(1024)
    select_kernel(Keys<T> keys, int pieces, int k, int bits, uint64_t* kept) {
  __shared__ int of_warp[2][32];
  gpu::await_earlier_kernels();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int turn = 0;
  // The sum of the lanes' counts over the warps before `end`.
  const auto total = [&](int count, int end) {
    of_warp[turn ^= 1][warp] = __reduce_add_sync(~0U, count);
    __syncthreads();
    return __reduce_add_sync(~0U, lane < end ? of_warp[turn][lane] : 0);
  };
  const int64_t row = blockIdx.x / pieces, piece = blockIdx.x % pieces;
  const int first = int(keys.length * piece / pieces) + warp * 32 * kRanksOfLane + lane;
  const int end = int(keys.length * (piece + 1) / pieces);
  uint32_t ranks[kRanksOfLane];
  unrolled<kRanksOfLane>([&](int e) {
    const uint32_t rank = keys.at(row, min(first + 32 * e, end - 1)) >> 32;
    ranks[e] = (first + 32 * e < end ? rank : ~0U) >> (32 - bits);
  });
  const auto count = [&](auto holds) {
    int found = 0;
    unrolled<kRanksOfLane>([&](int e) { found += holds(ranks[e]) ? 1 : 0; });
    return found;
  };

  uint32_t bound = 0;
  int below = 0;  // All ranks under the bound are kept, and the first k - below that equal it.
  for (int bit = bits - 1; bit >= 0 && below < k; --bit) {
    const uint32_t trial = bound | 1U << bit;
    if (const int under = total(count([&](uint32_t rank) { return rank < trial; }), blockDim.x / 32);
        under <= k)
      bound = trial, below = under;
  }
  int less = total(count([&](uint32_t rank) { return rank < bound; }), warp);
  int ties = total(count([&](uint32_t rank) { return rank == bound; }), warp);
  unrolled<kRanksOfLane>([&](int e) {
    if (!__any_sync(~0U, ranks[e] <= bound)) return;
    const unsigned are_less = __ballot_sync(~0U, ranks[e] < bound),
                   are_tied = __ballot_sync(~0U, ranks[e] == bound);
    const unsigned earlier = (1U << lane) - 1;
    const int tie = ties + __popc(are_tied & earlier),
              place = less + __popc(are_less & earlier) + min(tie, k - below);
    if (ranks[e] < bound || (ranks[e] == bound && tie < k - below))
      kept[int64_t{blockIdx.x} * k + place] = keys.at(row, first + 32 * e);
    less += __popc(are_less), ties += __popc(are_tied);
  });
}

constexpr int kKeysOfThread = 8, kMostSortingThreads = SortRows::kShort / kKeysOfThread;

// A bitonic sort, in which a power of two of `threads` share a row. Each merge first compares the keys with
// their mirror images, and then with those at half the distance, again and again.
template <class T>
__global__ void __launch_bounds__(kMostSortingThreads)
    bitonic_kernel(Keys<T> keys, int threads, int k, int32_t* indices) {
  // The rank of a 16-bit value and a short row's index fit 32 bits, which halves the work.
  using Key = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
  constexpr Key kIndexBits = sizeof(T) == 2 ? SortRows::kShort - 1 : ~0U;
  Key* offered = &gpu::shared_memory<Key>();
  gpu::await_earlier_kernels();
  const int64_t row = gpu::global_thread() / threads;
  const int member = threadIdx.x & (threads - 1), length = row < keys.count ? keys.length : 0;
  T loaded[kKeysOfThread]{};
  Key own[kKeysOfThread];
  unrolled<kKeysOfThread>([&](int e) {
    if (const int j = e * threads + member; j < length) loaded[e] = keys.read(row, j);
  });
  unrolled<kKeysOfThread>([&](int e) {
    const int j = e * threads + member;
    const uint64_t key = j < length ? keys.key_of(loaded[e], j) : ~0ULL;
    own[e] = sizeof(T) == 2 ? (key >> 32 & ~kIndexBits) | (key & kIndexBits) : key;
  });

  // In these two, a key meets the one whose number differs from its own in the bits of the mask.
  const auto within_thread = [&](int mask) {
    unrolled<kKeysOfThread>([&](int e) {
      const Key a = own[e], b = own[e ^ mask];
      if (e < (e ^ mask)) own[e] = math::min(a, b), own[e ^ mask] = math::max(b, a);
    });
  };
  const auto between_threads = [&](int mask, int mask_within) {
    Key other[kKeysOfThread];
    if (mask < 32) {
      unrolled<kKeysOfThread>([&](int e) { other[e] = __shfl_xor_sync(~0U, own[e ^ mask_within], mask); });
    } else {
      __syncthreads();
      unrolled<kKeysOfThread>([&](int e) { offered[e * blockDim.x + threadIdx.x] = own[e ^ mask_within]; });
      __syncthreads();
      unrolled<kKeysOfThread>([&](int e) { other[e] = offered[e * blockDim.x + (threadIdx.x ^ mask)]; });
    }
    const bool keeps_smaller = member < (member ^ mask);
    unrolled<kKeysOfThread>(
        [&](int e) { own[e] = (other[e] < own[e]) == keeps_smaller ? other[e] : own[e]; });
  };
  within_thread(1), within_thread(3), within_thread(1), within_thread(7), within_thread(2), within_thread(1);
  for (int size = 2; size <= threads; size *= 2) {
    between_threads(size - 1, kKeysOfThread - 1);
    for (int distance = size / 4; distance > 0; distance /= 2) between_threads(distance, 0);
    within_thread(4), within_thread(2), within_thread(1);
  }
  unrolled<kKeysOfThread>([&](int e) {
    if (const int place = member * kKeysOfThread + e; place < k && length > 0)
      indices[row * k + place] = int32_t(own[e] & kIndexBits);
  });
}

// All rows are sorted as one, by keys that hold the row, the rank and the place in the row, in that order.
template <class T>
struct JoinKeys {
  Keys<T> keys;
  int bits, place_bits;
  uint64_t* joined;

  __device__ void operator()(int64_t i) const {
    const unsigned row = unsigned(i) / keys.length, j = unsigned(i) % keys.length;
    joined[i] = (uint64_t{row} << bits | keys.at(row, j) >> (64 - bits)) << place_bits | j;
  }
};

template <class T>
struct SplitKeys {
  Keys<T> keys;
  int k, place_bits;
  const uint64_t* joined;
  int32_t* indices;

  __device__ void operator()(int64_t i) const {
    const int64_t row = unsigned(i) / k;
    indices[i] =
        int32_t(keys.at(row, int(joined[row * keys.length + unsigned(i) % k] & ((1U << place_bits) - 1))));
  }
};

template <class T>
void sort_long_rows(const Keys<T>& keys, int bits, const Tensor& workspace, int k, int32_t* indices) {
  const int count = int(keys.count * keys.length), place_bits = std::bit_width(unsigned(keys.length - 1));
  const int all_bits = place_bits + bits + std::bit_width(uint64_t(keys.count - 1));
  auto* memory = static_cast<uint64_t*>(workspace.mutable_raw());
  const int64_t spacing = round_up(count, 32);
  cub::DoubleBuffer<uint64_t> joined(memory, memory + spacing);
  Each<JoinKeys<T>>{count, {keys, bits, place_bits, joined.Current()}}.cuda();
  size_t bytes = workspace.bytes() - 2 * spacing * sizeof(uint64_t);
  gpu::check(cub::DeviceRadixSort::SortKeys(memory + 2 * spacing, bytes, joined, count, place_bits, all_bits,
                                            gpu::stream()),
             "sorting");
  Each<SplitKeys<T>>{keys.count * k, {keys, k, place_bits, joined.Current(), indices}}.cuda();
}

}  // namespace

void SelectKeys::cuda() const {
  const auto warps = unsigned(ceil_div(ceil_div(rows.length(), pieces), 32 * kRanksOfLane));
  with_keys(rows, [&]<class T>(const Keys<T>& keys) {
    gpu::launch_early(select_kernel<T>, {keys.count * pieces, 32 * warps}, keys, int(pieces),
                      int(kept.dim(1) / pieces), rows.bits, static_cast<uint64_t*>(kept.mutable_raw()));
  });
}

void SortRows::cuda() const {
  const int k = int(indices.dim(1));
  with_keys(rows, [&]<class T>(const Keys<T>& keys) {
    if (keys.length > kShort)
      return sort_long_rows(keys, rows.bits, workspace, k, indices.mutable_data<int32_t>());
    const unsigned threads = std::bit_ceil(unsigned(ceil_div(keys.length, kKeysOfThread))),
                   block = std::max(threads, 128U);
    gpu::launch_early(
        bitonic_kernel<T>,
        {ceil_div(keys.count * threads, block), block, block * kKeysOfThread * sizeof(uint64_t)}, keys,
        int(threads), k, indices.mutable_data<int32_t>());
  });
}

}  // namespace ft::detail
