// The one statement of what a mask, a bias, softcap and ALiBi do to a score. Every kernel goes through it.
// Causal masks and windows are ops/softmax/band.h.
#pragma once

#include "flashtape/core/kernel.h"

namespace ft::detail {

// One head's [Tq, Tk] elements, by their strides. Null if the call has none.
struct Plane {
  std::byte* data;
  int64_t query, key;

  FT_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  FT_HOST_DEVICE T& at(int i, int j) const {
    return reinterpret_cast<T*>(data)[i * query + j * key];
  }
};

// A tensor that is read as [B, Hq, Tq, Tk]: its strides are 0 along what it lacks.
struct Broadcast {
  Plane first;
  int64_t batch_bytes, head_bytes;

  FT_HOST_DEVICE explicit operator bool() const { return bool(first); }
  FT_HOST_DEVICE Plane of(int b, int h) const {
    return {first.data + b * batch_bytes + h * head_bytes, first.query, first.key};
  }
};

// For query i and key j of one head. R is the type of the arithmetic.
template <class R>
struct HeadRules {
  Plane mask, bias, dbias;
  DType bias_dtype;
  R softcap, slope;  // 0 if there is none
  int diagonal;      // the key at query 0's own position

  FT_HOST_DEVICE bool keeps(int i, int j) const { return mask.at<uint8_t>(i, j) != 0; }

  // A capped score is softcap * ratio, where ratio = tanh(x / softcap).
  template <bool kExact = true>
  FT_HOST_DEVICE R cap_ratio(R x) const {
    return math::tanh<kExact>(x * (1 / softcap));
  }
  FT_HOST_DEVICE static R cap_slope(R ratio) { return 1 - ratio * ratio; }

  FT_HOST_DEVICE R alibi(int i, int j) const { return -slope * std::abs(static_cast<R>(i + diagonal - j)); }

  FT_HOST_DEVICE R bias_at(int i, int j) const {
    if (bias_dtype == DType::bf16) return widen(bias.at<BFloat16>(i, j));
    return bias_dtype == DType::f16 ? widen(bias.at<Float16>(i, j)) : bias.at<R>(i, j);
  }

  // All of them in their order, on x = scale * q.k. Kernels that work on tiles take them one at a time.
  FT_HOST_DEVICE R score(R x, int i, int j) const {
    if (softcap != 0) x = softcap * cap_ratio(x);
    if (bias) x += bias_at(i, j);
    if (slope != 0) x += alibi(i, j);
    return mask && !keeps(i, j) ? -kInfinity<R> : x;
  }
};

struct ScoreRules {
  Broadcast mask{}, bias{}, slopes{};
  Broadcast dbias{};  // backward adds to it; in f32, or f64
  DType bias_dtype = DType::f32;
  double softcap = 0;

  FT_HOST_DEVICE bool any() const { return mask || bias || slopes || softcap != 0; }

  template <class R = float>
  FT_HOST_DEVICE HeadRules<R> of(int b, int h, int diagonal) const {
    const R slope = slopes ? slopes.of(b, h).at<R>(0, 0) : 0;
    return {mask.of(b, h),           bias.of(b, h), dbias.of(b, h), bias_dtype,
            static_cast<R>(softcap), slope,         diagonal};
  }
};

// What a tile of a mask holds: either or both.
enum MaskState : uint8_t { kKeepsSome = 1, kHidesSome = 2 };

// The unfused op's mask and ALiBi, as dense offsets [B, Hq, Tq, Tk] to add to its scores.
template <class T>
struct ScoreOffsets {
  ScoreRules rules;
  int first_sequence, heads, queries, keys, diagonal;
  T* out;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t line = index / keys, matrix = line / queries;
    const auto head = rules.of<Real<T>>(first_sequence + int(matrix / heads), int(matrix % heads), diagonal);
    out[index] = narrow<T>(head.score(0, int(line % queries), int(index % keys)));
  }
};

}  // namespace ft::detail
