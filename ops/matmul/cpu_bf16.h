// Multipliers for gemm_cpu_16_bits.cpp that use x86's bf16 instructions. Any build for AVX-512 has them, and
// asks at run time whether the processor does. The instructions multiply pairs of bf16 that are neighbours in
// depth, and add the products to f32 sums. They treat denormal numbers as zero.
#pragma once

#include "flashtape/ops/matmul/cpu_tile.h"

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define FLASHTAPE_HAS_BF16_MULTIPLIERS

#include <sys/syscall.h>
#include <unistd.h>

namespace ft::detail::cpu {

// The packing that both kinds of instruction read. A pair takes the place of one float, and 16 x 16 pairs
// make a square, which is one AMX tile. A square of a is [row][pair], and one of b is [pair][column]. Squares
// follow each other along the depth, and are padded with zeros to a multiple of 32 rows or columns.
class Bf16Pairs {
 public:
  using Element = BFloat16;
  static constexpr int kStripRows = 32, kBandRows = 256, kBlockDepth = 512;

  static int packed_length(int depth) { return round_up(depth, kSquareDepth) / 2; }

  static void pack_a(float* to, Scalars<BFloat16> a, int rows, int depth) {
    a.step == 1 ? pack_neighbours<false>(to, a, rows, depth) : pack_interleaved<true>(to, a, rows, depth);
  }
  static void pack_b(float* to, Scalars<BFloat16> b, int depth, int columns) {
    b.row == 1 ? pack_neighbours<true>(to, b.transposed(), columns, depth)
               : pack_interleaved<false>(to, b.transposed(), columns, depth);
  }

 protected:
  static constexpr int kSide = 16, kSquareDepth = 2 * kSide;

 private:
  // A mask of the first `count` of 32 lanes.
  static uint32_t first_lanes(int count) { return (uint64_t{1} << std::clamp(count, 0, 32)) - 1; }

  // Stores the square whose i-th vector is load(i).
  template <bool kTransposes, class Load>
  [[gnu::always_inline]] static void store_square(float* to, const Load& load) {
    Vector<float> square[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) square[i] = _mm512_castsi512_ps(load(i));
    if constexpr (kTransposes) swap_blocks<float, kSide / 2>(square, std::make_index_sequence<kSide>());
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) store_vector(to + i * kSide, square[i]);
  }

  // Packs x [count, depth] that is contiguous along the depth, so that its pairs are already together.
  template <bool kTransposes>
  [[gnu::noinline]] static void pack_neighbours(float* to, Scalars<BFloat16> x, int count, int depth) {
    for (int first = 0; first < round_up(count, 2 * kSide); first += kSide) {
      for (int k = 0; k < depth; k += kSquareDepth) {
        const __mmask32 lanes = first_lanes(depth - k);
        store_square<kTransposes>(to + first * packed_length(depth) + k / 2 * kSide, [&](int i) {
          if (first + i >= count) return _mm512_setzero_si512();
          return _mm512_maskz_loadu_epi16(lanes, x.from(first + i).data + k);
        });
      }
    }
  }

  // Packs x [count, depth] that is contiguous along `count`, by interleaving two depths at a time.
  template <bool kTransposes>
  [[gnu::noinline]] static void pack_interleaved(float* to, Scalars<BFloat16> x, int count, int depth) {
    for (int k = 0; k < depth; k += kSquareDepth) {
      for (int first = 0; first < round_up(count, 2 * kSide); first += kSide) {
        const auto lanes = static_cast<__mmask16>(first_lanes(count - first));
        const auto low_halves = [&](int at) {
          if (at >= depth) return _mm512_setzero_si512();
          return _mm512_maskz_cvtepu16_epi32(0xFFFF,
                                             _mm256_maskz_loadu_epi16(lanes, x.from(0, at).data + first));
        };
        store_square<kTransposes>(to + first * packed_length(depth) + k / 2 * kSide, [&](int pair) {
          return low_halves(k + 2 * pair) | _mm512_maskz_slli_epi32(0xFFFF, low_halves(k + 2 * pair + 1), 16);
        });
      }
    }
  }
};

// Keeps 8 rows by 32 columns of sums in vector registers.
struct Avx512Bf16 : Bf16Pairs {
  static constexpr int kFewRows = 24;

  // Sapphire Rapids has these instructions beside AMX, but runs them at half the rate of f32 arithmetic.
  static bool beats_f32() {
    return __builtin_cpu_supports("avx512bf16") &&
           (__builtin_cpu_is("amd") || __builtin_cpu_is("cooperlake"));
  }

  [[gnu::noinline, gnu::target("avx512bf16")]] static void multiply(Tile<float> sums, bool adds,
                                                                    const float* a, const float* b, int rows,
                                                                    int columns, int depth) {
    const int length = packed_length(depth);
    for (int j = 0; j < columns; j += 2 * kSide) {
      for (int i = 0; i < rows; i += kBlockRows) {
        const float* a_rows = a + i / kSide * kSide * length + i % kSide * kSide;
        multiply_panel(sums.from(i, j), adds, a_rows, b + j * length, length);
      }
    }
  }

 private:
  static __m512bh as_pairs(__m512 x) { return reinterpret_cast<__m512bh>(x); }

  [[gnu::target("avx512bf16")]] static void multiply_panel(Tile<float> to, bool adds, const float* a,
                                                           const float* b, int length) {
    __m512 sums[kBlockRows][2];
#pragma GCC unroll 8
    for (int r = 0; r < kBlockRows; ++r) {
      sums[r][0] = adds ? load_vector(to[r]) : Vector<float>{};
      sums[r][1] = adds ? load_vector(to[r] + kSide) : Vector<float>{};
    }
    for (int pair = 0; pair < length; ++pair) {
      const __m512bh left = as_pairs(load_vector(b + pair * kSide));
      const __m512bh right = as_pairs(load_vector(b + (length + pair) * kSide));
      const float* column = a + pair / kSide * kSide * kSide + pair % kSide;
#pragma GCC unroll 8
      for (int r = 0; r < kBlockRows; ++r) {
        const __m512bh repeated = as_pairs(_mm512_set1_ps(column[r * kSide]));
        sums[r][0] = _mm512_dpbf16_ps(sums[r][0], repeated, left);
        sums[r][1] = _mm512_dpbf16_ps(sums[r][1], repeated, right);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kBlockRows; ++r) {
      store_vector(to[r], sums[r][0]);
      store_vector(to[r] + kSide, sums[r][1]);
    }
  }
};

// Keeps 32 x 32 sums in tile registers 0 to 3, while squares of a pass through 4 and 5, and those of b
// through 6 and 7. A thread may multiply while it holds an object of this class.
class Amx : public Bf16Pairs {
 public:
  static constexpr int kFewRows = 8;

  // Linux saves the tile registers only for a process that has asked. It refuses if the processor has none.
  static bool is_permitted() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
    static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return permitted;
  }

  [[gnu::target("amx-tile")]] Amx() {
    static constexpr Configuration kSquares;
    _tile_loadconfig(&kSquares);
  }
  Amx(const Amx&) = delete;
  Amx& operator=(const Amx&) = delete;
  [[gnu::target("amx-tile")]] ~Amx() { _tile_release(); }

  [[gnu::noinline, gnu::target("amx-tile,amx-bf16")]] static void multiply(Tile<float> sums, bool adds,
                                                                           const float* a, const float* b,
                                                                           int /*rows*/, int columns,
                                                                           int depth) {
    asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
    const int length = packed_length(depth);
    const int64_t stride = sums.stride * static_cast<int64_t>(sizeof(float));
    for (int j = 0; j < columns; j += 2 * kSide) {
      float *upper = sums[0] + j, *lower = sums[kSide] + j;
      if (adds) {
        _tile_loadd(0, upper, stride);
        _tile_loadd(1, upper + kSide, stride);
        _tile_loadd(2, lower, stride);
        _tile_loadd(3, lower + kSide, stride);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      add_products(a, b + j * length, length);
      _tile_stored(0, upper, stride);
      _tile_stored(1, upper + kSide, stride);
      _tile_stored(2, lower, stride);
      _tile_stored(3, lower + kSide, stride);
    }
  }

 private:
  static constexpr int64_t kRowBytes = 64;

  // The processor's format for the shapes of the tile registers.
  struct alignas(64) Configuration {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };

  // The loads of b are marked as streaming, so that a stays in the first-level cache for the next columns.
  [[gnu::always_inline, gnu::target("amx-tile,amx-bf16")]] static void add_products(const float* a,
                                                                                    const float* b,
                                                                                    int length) {
    for (int pair = 0; pair < length; pair += kSide) {
      _tile_loadd(4, a + pair * kSide, kRowBytes);
      _tile_stream_loadd(6, b + pair * kSide, kRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, b + (length + pair) * kSide, kRowBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, a + (length + pair) * kSide, kRowBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
};

}  // namespace ft::detail::cpu

#endif
