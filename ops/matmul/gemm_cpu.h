// What the CPU's products in f32 and in 16 bits share.
#pragma once

#include <unistd.h>

#include "flashtape/ops/activation/formulas.h"
#include "flashtape/ops/matmul/cpu_tile.h"
#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail::cpu {

constexpr int kMostDepth = 384;  // of a block in f32: its rows of a stay in the first-level cache
constexpr int kPackedRows = 96;  // of a at a time, where it must be transposed or widened
constexpr int kLine = 16;        // at least a cache line of elements

// The size of the second-level cache.
inline int64_t cache_bytes() {
  static const int64_t bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 19, 1 << 21);
  return bytes;
}

// The largest piece, in whole units, when `size` is cut evenly into pieces of about `most` or less.
inline int64_t even_piece(int64_t size, int64_t most, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, std::max(most, unit))), unit);
}

template <class T>
Scalars<T> scalars_of(const T* data, Gemm::Layout layout) {
  return layout.transposed ? Scalars<T>{data, 1, layout.leading} : Scalars<T>{data, layout.leading, 1};
}

// Packs b [depth, columns] as [panels, depth, kPanel].
template <class R, class T>
void pack_panels(R* panels, Scalars<T> b, int depth, int columns) {
  const int band = b.step == 1 ? kLine : depth;  // so that b is read in the order of its memory
  for (int k = 0; k < depth; k += band) {
    for (int j = 0; j < columns; j += kPanel<R>) {
      pack(Tile<R>{panels + j * depth, kPanel<R>}.from(k), b.from(k, j), std::min(band, depth - k),
           std::min(kPanel<R>, columns - j));
    }
  }
}

template <class T>
void apply_gelu(Tile<T> to, Tile<T> from, int rows, int columns) {
  for (int i = 0; i < rows; ++i) {
#pragma omp simd
    for (int j = 0; j < columns; ++j) to[i][j] = narrow<T>(Gelu<Real<T>>::value(widen(from[i][j])));
  }
}

// The most rows of a for which FewRowsProduct is faster than a product that packs b.
int few_rows_in_16_bits(DType dtype);

// Gemm::cpu_workspace() and Gemm::cpu(), where a and b are bf16 or f16.
Tensor workspace_for_16_bits(const Gemm& g);
void multiply_16_bits(const Gemm& g);

}  // namespace ft::detail::cpu
