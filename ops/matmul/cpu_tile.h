// The register-blocked product that the CPU's matrix products and attention share.
#pragma once

#include "flashtape/core/cpu_vectors.h"

namespace ft::detail::cpu {

// The tile is tuned for fused multiply-adds in AVX-512, AVX2 and NEON. Elsewhere, matrix products are
// Eigen's.
#if (defined(__AVX2__) && defined(__FMA__)) || defined(__aarch64__)
constexpr bool kTileIsTuned = true;
#else
constexpr bool kTileIsTuned = false;
#endif

// x 2 vectors of accumulators: half of 32 registers, or three quarters of 16.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kBlockRows = 8;
#else
constexpr int kBlockRows = 6;
#endif

// The columns that the product computes at a time.
template <class R>
constexpr int kPanel = 2 * kWidth<R>;

// copy(), with zeros from `columns` to the end of their last panel.
template <class R, class From>
void pack(Tile<R> to, Scalars<From> from, int rows, int columns, Real<R> scale = 1) {
  copy(to, from, rows, columns, scale);
  const int padded = round_up(columns, kPanel<R>);
  for (int i = 0; i < rows && padded > columns; ++i) std::fill(to[i] + columns, to[i] + padded, R{0});
}

// a [rows, depth] times b [depth, panel]. kRows x one panel of sums stay in registers while a and b stream
// past, and each runs in the order of its depth. Calls finish(row, column, vector of sums) with the result.
template <int kRows = kBlockRows, class R, class Finish>
[[gnu::always_inline]] inline void multiply_rows(Scalars<R> a, Tile<R> b, int row, int rows, int depth,
                                                 const Finish& finish) {
  for (; row + kRows <= rows; row += kRows) {
    const Scalars<R> block = a.from(row);
    Vector<R> sums[kRows][2] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; ++k) {
      const Vector<R> left = load_vector(b[k]), right = load_vector(b[k] + kWidth<R>);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) sums[r][0] += block(r, k) * left, sums[r][1] += block(r, k) * right;
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) finish(row + r, 0, sums[r][0]), finish(row + r, kWidth<R>, sums[r][1]);
  }
  if constexpr (kRows > 1) multiply_rows<(kRows > 4 ? 4 : kRows / 2)>(a, b, row, rows, depth, finish);
}

// c = a b.
template <class R>
[[gnu::noinline]] void multiply(Tile<R> c, Scalars<R> a, Tile<R> b, int rows, int depth) {
  multiply_rows(a, b, 0, rows, depth, [=](int i, int j, Vector<R> sums) { store_vector(c[i] + j, sums); });
}

// c = c * factors + a b, with a factor for each column; or with none, c += a b.
template <class R>
[[gnu::noinline]] void multiply_add(Tile<R> c, Scalars<R> a, Tile<R> b, int rows, int depth,
                                    const R* factors = nullptr) {
  const auto factor = [&](int j) { return factors == nullptr ? Vector<R>{} + 1 : load_vector(factors + j); };
  multiply_rows(a, b, 0, rows, depth,
                [=, left = factor(0), right = factor(kWidth<R>)](int i, int j, Vector<R> sums) {
                  store_vector(c[i] + j, load_vector(c[i] + j) * (j == 0 ? left : right) + sums);
                });
}

}  // namespace ft::detail::cpu
