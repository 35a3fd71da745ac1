// The kernels of rms_norm_and_rotate. Below, z = x * rstd is a normalised head, and its element j is paired
// with element j + half.
#pragma once

#include "flashtape/core/kernel.h"

namespace ft::detail {

// x [tokens, heads, 2 half] has the heads of q, then those of k, then those of v.
template <class T>
struct PackedHeads {
  using R = Real<T>;
  int64_t tokens, table_rows;
  int heads, kv_heads, half;
  R epsilon;
  const T *x, *q_weight, *k_weight;
  const R* table;

  FT_HOST_DEVICE bool is_value(int head) const { return head >= heads - kv_heads; }
  FT_HOST_DEVICE const T* weight_of(int head) const {
    return head < heads - 2 * kv_heads ? q_weight : k_weight;
  }
  FT_HOST_DEVICE const R* cosines_of(int64_t token) const {
    return table + int64_t{uint32_t(token) % uint32_t(table_rows)} * 2 * half;
  }
  FT_HOST_DEVICE int64_t start_of(int64_t token, int head) const { return (token * heads + head) * 2 * half; }
  FT_HOST_DEVICE R rstd(R sum_of_squares) const {
    return 1 / std::sqrt(sum_of_squares / (2 * half) + epsilon);
  }
};

template <class R>
struct TurnedPair {
  FT_HOST_DEVICE TurnedPair(R a, R b, R cosine, R sine)
      : first(a * cosine - b * sine), second(b * cosine + a * sine) {}

  R first, second;
};

template <class T>
struct NormAndRotate {
  using R = Real<T>;
  PackedHeads<T> in;
  T* y;

  void cpu() const {
    parallel_for(in.tokens, 4 * in.heads * in.half, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        for (int head = 0; head < in.heads; ++head) run_head(token, head);
      }
    });
  }
  void cuda() const;

  void run_head(int64_t token, int head) const {
    const int half = in.half;
    const T *x = in.x + in.start_of(token, head), *weight = in.weight_of(head);
    T* out = y + in.start_of(token, head);
    if (in.is_value(head)) return void(std::copy_n(x, 2 * half, out));
    R squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int j = 0; j < 2 * half; ++j) squares += widen(x[j]) * widen(x[j]);
    const R rstd = in.rstd(squares), *cosines = in.cosines_of(token);
#pragma omp simd
    for (int j = 0; j < half; ++j) {
      const TurnedPair<R> turned(widen(x[j]) * rstd * widen(weight[j]),
                                 widen(x[half + j]) * rstd * widen(weight[half + j]), cosines[j],
                                 cosines[half + j]);
      out[j] = narrow<T>(turned.first);
      out[half + j] = narrow<T>(turned.second);
    }
  }
};

// Turning dy back gives d, the gradient of the norm's result. Then dweight is the sum of d * z, and with dz =
// d * weight, dx = rstd * (dz - z * mean(dz z)). It replaces dy, so the heads of v need no work. Part p takes
// the tokens p, p + parts, and so on.
template <class T>
struct NormAndRotateBackward {
  using R = Real<T>;
  static constexpr int kMostHalf = 128;
  PackedHeads<T> in;
  int saved_heads;  // that `in.x` has for each token, which need not include those of v
  T* gradient;
  int64_t parts;
  R* dweights;  // [parts, normed heads, 2 half]

  FT_HOST_DEVICE int normed_heads() const { return in.heads - in.kv_heads; }
  FT_HOST_DEVICE const T* x_of(int64_t token, int head) const {
    return in.x + (token * saved_heads + head) * 2 * in.half;
  }
  FT_HOST_DEVICE R* dweight_of(int64_t part, int head) const {
    return dweights + (part * normed_heads() + head) * 2 * in.half;
  }

  void cpu() const {
    parallel_for(parts, in.tokens / parts * 8 * in.heads * in.half, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        std::fill(dweight_of(part, 0), dweight_of(part + 1, 0), R{0});
        for (int64_t token = part; token < in.tokens; token += parts) {
          for (int head = 0; head < normed_heads(); ++head) run_head(token, head, dweight_of(part, head));
        }
      }
    });
  }
  void cuda() const;

  void run_head(int64_t token, int head, R* dweight) const {
    const int half = in.half;
    T* given = gradient + in.start_of(token, head);
    const T *x = x_of(token, head), *weight = in.weight_of(head);
    const R* cosines = in.cosines_of(token);
    R d[2 * kMostHalf], squares = 0, dz_x = 0;
#pragma omp simd
    for (int j = 0; j < half; ++j) {
      const TurnedPair<R> back(widen(given[j]), widen(given[half + j]), cosines[j], -cosines[half + j]);
      d[j] = back.first;
      d[half + j] = back.second;
    }
#pragma omp simd reduction(+ : squares, dz_x)
    for (int j = 0; j < 2 * half; ++j) {
      squares += widen(x[j]) * widen(x[j]);
      dz_x += d[j] * widen(weight[j]) * widen(x[j]);
    }
    const R rstd = in.rstd(squares), along_z = dz_x * rstd / (2 * half);
#pragma omp simd
    for (int j = 0; j < 2 * half; ++j) {
      const R z = widen(x[j]) * rstd;
      dweight[j] += d[j] * z;
      given[j] = narrow<T>(rstd * (d[j] * widen(weight[j]) - z * along_z));
    }
  }
};

}  // namespace ft::detail
