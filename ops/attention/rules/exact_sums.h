// Sums that many threads add to, and whose results do not depend on the order of the additions.
//
// A sum is 16 doubles, each of which takes the floats with one of 8 neighbouring exponents. Those have 31
// bits between them, so a double adds 4 million of them with no rounding. Terms under 2^-95 are dropped, and
// terms over 2^33 share the last double, where they may round.
#pragma once

#include "flashtape/core/kernel.h"

namespace ft::detail {

struct ExactSums {
  static constexpr int kBins = 16;
  double* bins = nullptr;  // [kBins, count]
  int64_t count = 0;

  FT_HOST_DEVICE explicit operator bool() const { return bins != nullptr; }
  FT_HOST_DEVICE ExactSums from(int64_t first) const {
    return {bins == nullptr ? bins : bins + first, count};
  }

  FT_HOST_DEVICE void add(int64_t index, float x) const {
    const int bin = static_cast<int>(bit_cast<uint32_t>(x) >> 26 & 31) - 4;
    if (bin < 0) return;
    double& sum = bins[math::min(bin, kBins - 1) * count + index];
#ifdef __CUDA_ARCH__
    atomicAdd(&sum, double{x});
#else
#pragma omp atomic
    sum += x;
#endif
  }

  // Three floats hold a double.
  void add(int64_t index, double x) const {
    for (int part = 0; part < 3; ++part, x -= static_cast<float>(x)) add(index, static_cast<float>(x));
  }
};

template <class R>
struct ReadExactSums {
  ExactSums sums;
  R* out;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    double total = 0;
    for (int bin = 0; bin < ExactSums::kBins; ++bin) total += sums.bins[bin * sums.count + index];
    out[index] = static_cast<R>(total);
  }
};

}  // namespace ft::detail
