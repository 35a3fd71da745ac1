// RMS norm is layer norm with the mean taken as 0. Below, z = (x - mean) * rstd is the normalised input,
// and `moments` holds each row's mean and rstd.
#pragma once

#include "flashtape/core/map.h"
#include "flashtape/core/rows.h"

namespace ft::detail {

template <class T>
struct NormForward {
  using Element = T;
  using R = Real<T>;
  bool centred;
  R epsilon;
  const T *x, *weight, *bias;
  T* y;
  R* moments;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const R n = static_cast<R>(row.width);
    const R mean = centred ? row.sum([](int, R v) { return v; }, x + at) / n : 0;
    const R variance = row.sum([=](int, R v) { return (v - mean) * (v - mean); }, x + at) / n;
    const R rstd = 1 / std::sqrt(variance + epsilon);
    if (bias == nullptr) {
      row.map(
          y + at, [=](int, R v, R w) { return (v - mean) * rstd * w; }, x + at, weight);
    } else {
      row.map(
          y + at, [=](int, R v, R w, R b) { return (v - mean) * rstd * w + b; }, x + at, weight, bias);
    }
    if (row.leader()) store(moments + 2 * row.index, Pack<R, 2>{mean, rstd});
  }
};

// With dz = dy * weight: dx = rstd * (dz - mean(dz) - z * mean(dz z)).
template <class T>
struct NormBackward {
  using Element = T;
  using R = Real<T>;
  bool centred, accumulate;
  const T *x, *weight, *dy;
  const R* moments;
  T* dx;

  FT_HOST_DEVICE static R gradient(R dz, R z, R rstd, R shift, R along_z) {
    return rstd * (dz - shift - z * along_z);
  }

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t at = row.index * row.width;
    const R n = static_cast<R>(row.width);
    const R mean = moments[2 * row.index];
    const R rstd = moments[2 * row.index + 1];
    const auto dz_z = [=](int, R v, R d, R w) { return d * w * (v - mean) * rstd; };
    const R along_z = row.sum(dz_z, x + at, dy + at, weight) / n;
    const R shift = centred ? row.sum([](int, R d, R w) { return d * w; }, dy + at, weight) / n : 0;
    const auto grad = [=](int, R v, R d, R w, R earlier = 0) {
      return earlier + gradient(d * w, (v - mean) * rstd, rstd, shift, along_z);
    };
    accumulate ? row.map(dx + at, grad, x + at, dy + at, weight, dx + at)
               : row.map(dx + at, grad, x + at, dy + at, weight);
  }
};

// All three gradients in one pass, for rows that fit a warp's registers, and on the CPU for any. Each of
// `parts` blocks or threads leaves its own sums of dy * z and of dy.
template <class T>
struct ShortRowsBackward {
  using R = Real<T>;
  NormBackward<T> formula;
  int64_t rows;
  int width, parts;
  R* sums;  // [2, parts, width]

  static bool takes(Device device, int64_t width) {
    return device == Device::cpu || (width % kPackSize<T> == 0 && width <= 192 * kPackSize<T>);
  }

  void cpu() const {
    parallel_for(parts, rows / parts * width, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) run_part(part);
    });
  }
  void cuda() const;

  [[gnu::flatten]] void run_part(int64_t part) const {
    const NormBackward<T> f = formula;
    const int n = width;
    R* __restrict dweight = sums + part * n;
    R* __restrict dbias = sums + (parts + part) * n;
    for (R* totals : {dweight, dbias}) std::fill_n(totals, n, R{0});
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      const R mean = f.moments[2 * row], rstd = f.moments[2 * row + 1];
      const T *x = f.x + row * n, *dy = f.dy + row * n;
#pragma omp simd
      for (int j = 0; j < n; ++j)
        dweight[j] += widen(dy[j]) * (widen(x[j]) - mean) * rstd, dbias[j] += widen(dy[j]);
      f(CpuRow<T>{row, n});
    }
  }
};

// Summed over the rows, these are dweight and dbias.
struct NormTerms {
  template <class R>
  FT_HOST_DEVICE Values<R, 2> operator()(R x, R dy, R mean, R rstd) const {
    return {{dy * (x - mean) * rstd, dy}};
  }
};

}  // namespace ft::detail
