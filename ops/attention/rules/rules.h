// The one statement of what a mask, the biases, softcap, ALiBi and sinks do to the scores. Every kernel goes
// through it. Causal masks and windows are ops/softmax/band.h, and patterns are cells.h.
#pragma once

#include "flashtape/ops/attention/rules/cells.h"
#include "flashtape/ops/attention/rules/exact_sums.h"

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
  const R* relative;  // These two are indexed by j - i.
  ExactSums drelative;
  bool has_pattern;
  DType bias_dtype;
  R softcap, slope;  // 0 if there is none
  int diagonal;      // the key at query 0's own position

  FT_HOST_DEVICE bool keeps(int i, int j) const { return mask.at<uint8_t>(i, j) != 0; }

  // Whether a tile with these TileWalk::bits() is partly hidden by the mask, as far as its cell tells.
  FT_HOST_DEVICE bool is_masked(const CellBits* bits) const {
    return mask && (has_pattern || bits != nullptr);
  }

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
    if (relative != nullptr) x += relative[j - i];
    if (slope != 0) x += alibi(i, j);
    return mask && !keeps(i, j) ? -kInfinity<R> : x;
  }
};

struct ScoreRules {
  Broadcast mask{}, bias{}, slopes{};
  Broadcast dbias{};  // backward adds to it; in f32, or f64
  DType bias_dtype = DType::f32;
  double softcap = 0;
  bool has_pattern = false, has_relative = false;
  Lines by_query{}, by_key{};  // of the pattern, or else of the mask

  // These are in f32, or f64. The relative bias is a RelativeTable, and backward adds its gradient to
  // `drelative`.
  const void *relative = nullptr, *sinks = nullptr;
  int64_t relative_size = 0, relative_origin = 0;
  ExactSums drelative{};
  void* dsinks = nullptr;  // Backward writes each query's share here, as m is laid out.

  // Whether a rule reads or changes single scores. A pattern and sinks do not.
  FT_HOST_DEVICE bool any() const { return mask || bias || has_relative || slopes || softcap != 0; }

  FT_HOST_DEVICE bool pattern_keeps(int b, int i, int j) const {
    if (!has_pattern) return true;
    const TileWalk<kCell> cell({j, j + 1}, by_query.last_run(b, 0, i));
    return !cell.done() && (cell.bits() == nullptr || cell.bits()->keeps(i, j));
  }

  // A row's softmax starts from its sink, with m = sink and l = 1.
  template <class R = float>
  FT_HOST_DEVICE R sink(int h) const {
    return sinks == nullptr ? -kInfinity<R> : static_cast<const R*>(sinks)[h];
  }
  // It is a key whose dP is 0, so its dS is -p delta.
  template <class R>
  FT_HOST_DEVICE void write_sink_gradient(int64_t statistic, int h, R m, R l, R delta) const {
    static_cast<R*>(dsinks)[statistic] = l == 0 ? 0 : -math::exp(sink<R>(h) - m) / l * delta;
  }

  template <class R = float>
  FT_HOST_DEVICE HeadRules<R> of(int b, int h, int diagonal) const {
    const R slope = slopes ? slopes.of(b, h).at<R>(0, 0) : 0;
    const int64_t own = h * relative_size - diagonal;
    return {mask.of(b, h),
            bias.of(b, h),
            dbias.of(b, h),
            relative == nullptr ? nullptr : static_cast<const R*>(relative) + relative_origin + own,
            drelative.from(own),
            has_pattern,
            bias_dtype,
            static_cast<R>(softcap),
            slope,
            diagonal};
  }
};

// The unfused op's pattern, mask, ALiBi and band, as dense offsets [B, Hq, Tq, Tk] to add to its scores.
template <class T>
struct ScoreOffsets {
  ScoreRules rules;
  BandedMatrix scores;
  int first_sequence, heads, diagonal;
  T* out;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t line = index / scores.columns, matrix = line / scores.rows;
    const int b = first_sequence + int(matrix / heads), i = int(line % scores.rows),
              j = int(index % scores.columns);
    const bool kept = scores.columns_of(i).contains(j) && rules.pattern_keeps(b, i, j);
    out[index] = narrow<T>(kept ? rules.of<Real<T>>(b, int(matrix % heads), diagonal).score(0, i, j)
                                : -kInfinity<Real<T>>);
  }
};

// The unfused op's indices into a relative bias, [Tq, Tk]. Query 0 and key 0 have the index `first`.
struct RelativeEntries {
  int64_t keys, first, entries;
  int32_t* out;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    out[index] = int32_t(math::min(math::max<int64_t>(first + index % keys - index / keys, 0), entries - 1));
  }
};

}  // namespace ft::detail
