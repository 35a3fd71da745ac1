#include "flashtape/ops/sort/sort.h"

#include "flashtape/core/host_values.h"
#include "flashtape/ops/index/along.h"
#include "flashtape/ops/sort/kernels.h"

namespace ft {

using namespace detail;

namespace {

constexpr int kFewKeys = 128, kVeryFewKeys = 8;

// Keeps at least the k smallest keys of a row, by dropping those that k others have been seen to beat.
template <class Key, class T>
int64_t gather_keys(const T* row, int64_t length, int64_t k, bool descending, Key* keys, int64_t room) {
  constexpr int kBatch = 32;
  int64_t count = 0;
  Key bound = ~Key{0};
  for (int64_t first = 0; first < length; first += kBatch) {
    const int size = static_cast<int>(std::min<int64_t>(kBatch, length - first));
    decltype(rank_of(*row, descending)) ranks[kBatch], least = ~0ULL >> (sizeof(T) == 8 ? 0 : 32);
#pragma omp simd reduction(min : least)
    for (int j = 0; j < size; ++j) least = std::min(least, ranks[j] = rank_of(row[first + j], descending));
    if (least > bound >> 32) continue;
    for (int j = 0; j < size; ++j) {
      keys[count] = Key{ranks[j]} << 32 | (first + j);
      count += keys[count] < bound ? 1 : 0;
    }
    if (count > k && (count + kBatch > room || (first + kBatch >= length && count > kFewKeys))) {
      std::nth_element(keys, keys + k - 1, keys + count);
      bound = keys[k - 1], count = k;
    }
  }
  return count;
}

// For a very small k, the keys are kept in order, and give their indices directly.
template <class Key, class T>
void insert_keys(const T* row, int64_t length, int64_t k, bool descending, Key* keys, int32_t* indices) {
  for (int64_t j = 0; j < length; ++j) {
    Key key = Key{rank_of(row[j], descending)} << 32 | j;
    if (j >= 8 * k && key >= keys[k - 1]) continue;  // Earlier, this would often be mispredicted.
    for (int64_t i = 0; i < std::min(j, k); ++i) {
      const Key other = keys[i], swaps = (key ^ other) & -static_cast<Key>(key < other);
      keys[i] = other ^ swaps, key ^= swaps;
    }
    if (j < k) keys[j] = key;
  }
  for (int64_t i = 0; i < k; ++i) indices[i] = static_cast<int32_t>(keys[i]);
}

// Few keys are placed by counting the smaller ones, which vectorises and mispredicts no branch.
template <class Key>
void put_in_order(Key* keys, int64_t count, int64_t k, int32_t* indices) {
  if (count > kFewKeys) std::sort(keys, keys + count);
  for (int64_t i = 0; i < count; ++i) {
    int64_t place = i;
    if (count <= kFewKeys)
      place = std::count_if(keys, keys + count, [own = keys[i]](Key key) { return key < own; });
    if (place < k) indices[place] = static_cast<int32_t>(keys[i]);
  }
}

Tensor keys_for(const KeyRows& rows, int64_t length) {
  return Tensor::empty({rows.count(), length, 2}, DType::i32, Device::cuda);
}

// The indices of the first k along the last dimension of a contiguous x. The GPU narrows long rows down in
// rounds, each of which keeps half or less.
Tensor first_of_rows(const Tensor& x, int64_t k, bool descending) {
  Tensor indices = Tensor::empty(x.shape().with(-1, k), DType::i32, x.device());
  if (indices.numel() == 0) return indices;
  const int bits = x.dtype() == DType::bf16 ? 16 : x.dtype() == DType::f16 ? 19 : 32;
  SortRows kernel{{x.reshape({-1, x.dim(-1)}), descending, bits}, indices.reshape({-1, k}), {}};
  for (KeyRows& rows = kernel.rows; x.device() == Device::cuda;) {
    const int64_t pieces =
        ceil_div(rows.length(), std::clamp<int64_t>(16 * k, 8192, SelectKeys::kMostLength));
    if (rows.length() <= 256 || (pieces == 1 ? 2 : 3) * k > rows.length() / pieces) {
      // Two copies of the keys, and CUB's counts: 1 KiB for each tile of over a thousand keys, and little
      // more.
      if (rows.length() > SortRows::kShort)
        kernel.workspace =
            Tensor::empty({17 * rows.count() * rows.length() + (1 << 20)}, DType::boolean, x.device());
      break;
    }
    const SelectKeys round{rows, pieces, keys_for(rows, pieces * k)};
    run(x.device(), round);
    rows.elements = round.kept;
  }
  run(x.device(), kernel);
  return indices;
}

// Both results have `dim` last in memory. The values are left out unless they are wanted.
TopK first_along(const char* op, const Var& x, int64_t k, int dim, bool descending, bool wants_values) {
  note_host_values(k);
  require(x.defined() && x.dtype() != DType::boolean && x.value().numel() <= 1 << 30, op,
          ": expected a floating or i32 tensor of at most 2^30 elements, got ", x.value());
  require(0 <= k && k <= x.dim(dim), op, ": cannot take ", k, " from dimension ", dim, " of ", x.shape());
  const Tensor rows = x.value().transpose(dim, -1).contiguous(), order = first_of_rows(rows, k, descending);
  const Tensor indices = order.transpose(dim, -1);
  if (!wants_values) return {{}, indices.contiguous()};
  const Tensor values = read_along(op, Tensor::empty(order.shape(), x.dtype(), x.device()), rows, -1, order);
  return {record_picked(op, x, dim, indices, values.transpose(dim, -1)), indices.contiguous()};
}

}  // namespace

void SortRows::cpu() const {
  const int64_t length = rows.length(), k = indices.dim(1), room = std::min(length, 2 * k + 32) + 32;
  int32_t* out = indices.mutable_data<int32_t>();
  dispatch(rows.elements.dtype(), [&]<class T>() {
    if constexpr (!std::is_same_v<T, bool>) {
      using Key = std::conditional_t<std::is_same_v<T, double>, __uint128_t, uint64_t>;
      const T* x = rows.elements.data<T>();
      parallel_for(rows.count(), 4 * length, [&](int64_t begin, int64_t end) {
        std::vector<Key> keys(room);
        for (int64_t i = begin; i < end; ++i) {
          const T* row = x + i * length;
          if (k <= kVeryFewKeys && length <= 1024) {
            insert_keys(row, length, k, rows.descending, keys.data(), out + i * k);
          } else {
            put_in_order(keys.data(), gather_keys(row, length, k, rows.descending, keys.data(), room), k,
                         out + i * k);
          }
        }
      });
    }
  });
}

TopK topk(const Var& x, int64_t k, int dim) { return first_along("topk", x, k, dim, true, true); }

TopK sort(const Var& x, int dim, bool descending) {
  return first_along("sort", x, x.dim(dim), dim, descending, true);
}

Tensor argsort(const Var& x, int dim, bool descending) {
  return first_along("argsort", x, x.dim(dim), dim, descending, false).indices;
}

}  // namespace ft
