// Each element becomes a key: an unsigned number whose high bits give its value's rank, and whose low 32 bits
// are its index. Keys are distinct, so any way of sorting them is stable.
#pragma once

#include "flashtape/core/kernel.h"

namespace ft::detail {

template <class T>
FT_HOST_DEVICE auto rank_of(T stored, bool descending) {
  using Bits = std::conditional_t<std::is_same_v<T, double>, uint64_t, uint32_t>;
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto x = widen(stored);
  const auto bits = bit_cast<Bits>(x == 0 ? 0 : x);  // -0 ties with 0
  const Bits rank = math::is_nan(x) ? ~Bits{0} : x < 0 && !std::is_integral_v<T> ? ~bits : bits ^ kSign;
  return descending ? ~rank : rank;
}

// Contiguous rows [count, length] of values, or of keys that have been made already.
struct KeyRows {
  Tensor elements;  // Keys are pairs of i32, as [count, length, 2].
  bool descending;
  int bits;  // at the top of a 32-bit rank, which are enough to tell values apart

  int64_t count() const { return elements.dim(0); }
  int64_t length() const { return elements.dim(1); }
};

// Puts the indices of each row's k smallest keys, in order, into `indices` [count, k]. On the GPU a block
// sorts a row of up to kShort keys. Longer ones go through CUB's radix sort, and need the workspace.
struct SortRows {
  static constexpr int64_t kShort = 4096;
  KeyRows rows;
  Tensor indices, workspace;

  void cpu() const;
  void cuda() const;
};

// On the GPU: cuts each row evenly into pieces of up to kMostLength keys, and keeps the k smallest of each in
// the order of their indices. `kept` is [count, pieces x k, 2].
struct SelectKeys {
  static constexpr int64_t kMostLength = 32768;
  KeyRows rows;
  int64_t pieces;
  Tensor kept;

  void cuda() const;
};

}  // namespace ft::detail
