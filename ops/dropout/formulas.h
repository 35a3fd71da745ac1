#pragma once

#include "flashtape/core/kernel.h"
#include "flashtape/core/philox.h"

namespace ft::detail {

// One counter decides a group of 8 neighbouring elements, with 16 bits each.
template <class T>
struct DropElements {
  random::Stream stream;
  uint32_t threshold;  // smaller draws are dropped
  int64_t first_group, count;
  const T *x, *residual;  // which may be null
  T* y;

  FT_HOST_DEVICE Real<T> scale() const { return Real<T>{65536} / static_cast<Real<T>>(65536 - threshold); }
  FT_HOST_DEVICE T after(uint32_t draw, Real<T> factor, T value, T added) const {
    return narrow<T>((draw < threshold ? 0 : widen(value) * factor) + widen(added));
  }

  FT_HOST_DEVICE void operator()(int64_t group) const {
    const Bits bits = Philox(stream)(first_group + group);
    const Real<T> factor = scale();
    const auto dropped = [&](int j, T value, T added) {
      return after(bits.word[j / 2] >> (j % 2 * 16) & 0xFFFF, factor, value, added);
    };
    const int64_t at = 8 * group;
    if (at + 8 <= count) {
      Pack<T, 8> pack = load<8>(x + at);
      const Pack<T, 8> added = residual != nullptr ? load<8>(residual + at) : Pack<T, 8>{};
      for (int j = 0; j < 8; ++j) pack.at[j] = dropped(j, pack.at[j], added.at[j]);
      store(y + at, pack);
    } else {
      for (int j = 0; j < 8; ++j) {
        if (at + j < count) y[at + j] = dropped(j, x[at + j], residual != nullptr ? residual[at + j] : T{});
      }
    }
  }
};

}  // namespace ft::detail
