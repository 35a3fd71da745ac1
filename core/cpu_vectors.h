// The vocabulary of the CPU's kernels: vectors, tiles, and a copy that transposes in registers. It is written
// with the compiler's vector types, so one source serves AVX-512, AVX2, SSE and NEON.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <utility>

#include "flashtape/core/kernel.h"

namespace ft::detail::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class R>
struct VectorOf {
  typedef R Type __attribute__((vector_size(kVectorBytes), may_alias, aligned(alignof(R))));  // NOLINT
};
template <class R>
using Vector = typename VectorOf<std::remove_const_t<R>>::Type;
template <class R>
constexpr int kWidth = kVectorBytes / sizeof(R);

// A vector holds the type that arithmetic is done in, so a load widens 16-bit elements.
template <class T>
[[gnu::always_inline]] inline Vector<Real<T>> load_vector(const T* from) {
  if constexpr (std::is_same_v<T, Real<T>>) {
    return *reinterpret_cast<const Vector<T>*>(from);
  } else {
    // On x86, GCC makes slow code of the portable loop.
#if defined(__AVX512F__)
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    if constexpr (std::is_same_v<T, Float16>) return _mm512_maskz_cvtph_ps(0xFFFF, bits);
    return _mm512_castsi512_ps(
        _mm512_maskz_slli_epi32(0xFFFF, _mm512_maskz_cvtepu16_epi32(0xFFFF, bits), 16));
#elif defined(__AVX2__) && defined(__F16C__)
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(bits);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
#else
    Vector<float> lanes;
    for (int lane = 0; lane < kWidth<float>; ++lane) lanes[lane] = widen(from[lane]);
    return lanes;
#endif
  }
}

// A store rounds to 16-bit elements as narrow() does.
template <class T>
[[gnu::always_inline]] inline void store_vector(T* to, Vector<Real<T>> vector) {
  if constexpr (std::is_same_v<T, Real<T>>) {
    *reinterpret_cast<Vector<T>*>(to) = vector;
  } else {
    float lanes[kWidth<float>];
    store_vector(lanes, vector);
#pragma omp simd
    for (int lane = 0; lane < kWidth<float>; ++lane) to[lane] = narrow<T>(lanes[lane]);
  }
}

// Asks the second-level cache for the element that lies `ahead` of this one, which need not exist.
template <class T>
[[gnu::always_inline]] inline void prefetch(const T* element, int64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(element) + ahead * sizeof(T)), 0, 2);
}

// Contiguous rows.
template <class R>
struct Tile {
  R* data;
  int64_t stride;

  R* operator[](int64_t row) const { return data + row * stride; }
  Tile from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// A matrix with any strides.
template <class R>
struct Scalars {
  const R* data;
  int64_t row, step;

  R operator()(int64_t i, int64_t j) const { return data[i * row + j * step]; }
  Scalars from(int64_t i, int64_t j = 0) const { return {data + i * row + j * step, row, step}; }
  Scalars transposed() const { return {data, step, row}; }
};

template <class R>
Scalars<R> as_is(Tile<R> tile) {
  return {tile.data, tile.stride, 1};
}

template <class R>
Scalars<R> transposed(Tile<R> tile) {
  return {tile.data, 1, tile.stride};
}

// Transposes a square of vectors, by swapping its off-diagonal blocks of each size in turn.
template <class R, int kSize, size_t... J>
[[gnu::always_inline]] inline void swap_blocks(Vector<R>* rows, std::index_sequence<J...> lanes) {
  constexpr int kCount = sizeof...(J);
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) {
    if ((i & kSize) != 0) continue;
    const Vector<R> upper = rows[i], lower = rows[i + kSize];
    rows[i] = __builtin_shufflevector(upper, lower, ((J & kSize) != 0 ? kCount + J - kSize : J)...);
    rows[i + kSize] = __builtin_shufflevector(upper, lower, ((J & kSize) != 0 ? kCount + J : J + kSize)...);
  }
  if constexpr (kSize > 1) swap_blocks<R, kSize / 2>(rows, lanes);
}

// to[i][j] = scale * from(i, j). It moves whole vectors, or squares of them, of which the last may overlap
// the one before. The rows that it reads are short and far apart, so it asks for them ahead of time itself.
template <class To, class From>
[[gnu::noinline]] void copy(Tile<To> to, Scalars<From> from, int rows, int columns, Real<To> scale = 1) {
  using R = Real<To>;
  constexpr int kSide = kWidth<R>, kAhead = 16;
  if (columns >= kSide && from.step == 1) {
    for (int i = 0; i < rows; ++i) {
      for (int next = 0; next < columns; next += kSide) {
        const int j = std::min(next, columns - kSide);
        if (i + kAhead < rows) __builtin_prefetch(from.from(i + kAhead, j).data);
        store_vector(to[i] + j, load_vector(from.from(i, j).data) * scale);
      }
    }
  } else if (columns >= kSide && rows >= kSide && from.row == 1) {
    for (int next = 0; next < columns; next += kSide) {
      const int j = std::min(next, columns - kSide);
      const int64_t ahead = (rows < 4 * kSide ? 4 : 1) * kSide * from.step;
      for (int below = 0; below < rows; below += kSide) {
        const int i = std::min(below, rows - kSide);
        Vector<R> square[kSide];
#pragma GCC unroll 16
        for (int r = 0; r < kSide; ++r) {
          prefetch(from.from(i, j + r).data, ahead);
          square[r] = load_vector(from.from(i, j + r).data);
        }
        swap_blocks<R, kSide / 2>(square, std::make_index_sequence<kSide>());
#pragma GCC unroll 16
        for (int r = 0; r < kSide; ++r) store_vector(to[i + r] + j, square[r] * scale);
      }
    }
  } else {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) to[i][j] = narrow<To>(widen(from(i, j)) * scale);
    }
  }
}

}  // namespace ft::detail::cpu
