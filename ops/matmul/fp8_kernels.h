// The two 8-bit formats, and the kernels that round a bf16 matrix to them.
#pragma once

#include "flashtape/ops/matmul/factor.h"

namespace ft::detail {

// What make_factor and multiply do in FP8. `x` is a dense matrix.
Factor round_to_fp8(const Tensor& x, const FactorOptions& options);
void multiply_in_fp8(const Factor& a, const Factor& b, const GradTarget& c, const GemmExtras& extras);

template <Fp8Format kFormat>
struct Fp8 {
  static constexpr int kMantissa = kFormat == Fp8Format::e4m3 ? 3 : 2;
  static constexpr int kBias = kFormat == Fp8Format::e4m3 ? 7 : 15;
  static constexpr float kLargest = kFormat == Fp8Format::e4m3 ? 448 : 57344;
  static constexpr uint8_t kNan = 0x7F;

  // To nearest even, and at most kLargest. Adding a larger power of two makes the FPU do the rounding.
  FT_HOST_DEVICE static uint32_t encode(float x) {
    const float magnitude = math::min(std::abs(x), kLargest);
    const uint32_t exponent = math::max<uint32_t>(bit_cast<uint32_t>(magnitude) >> 23, 128 - kBias);
    const uint32_t shifter = (exponent + 23 - kMantissa) << 23;
    const uint32_t units = bit_cast<uint32_t>(magnitude + bit_cast<float>(shifter)) - shifter;
    const uint32_t code = ((exponent - (128 - kBias)) << kMantissa) + units;
    return x != x ? kNan : code | bit_cast<uint32_t>(x) >> 31 << 7;
  }

  FT_HOST_DEVICE static uint16_t encode_pair(float first, float second) {
// CUDA 12.0 has these instructions only for Hopper.
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1200)
    uint16_t pair;
    if constexpr (kFormat == Fp8Format::e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    }
    return pair;
#else
    return static_cast<uint16_t>(encode(first) | encode(second) << 8);
#endif
  }

  static float decode(uint8_t code) {
    if ((code & kNan) == kNan) return std::numeric_limits<float>::quiet_NaN();
    const int exponent = (code & 0x7F) >> kMantissa, fraction = code % (1 << kMantissa);
    const int units = fraction + (exponent > 0 ? 1 << kMantissa : 0);
    return std::ldexp(static_cast<float>(code >= 0x80 ? -units : units),
                      std::max(exponent, 1) - kBias - kMantissa);
  }

  // The power of two by which values up to `largest` must be divided to lie under 2^(kBias + 1). It is
  // infinite if `largest` is, so that the product is not finite either.
  FT_HOST_DEVICE static float scale_for(float largest) {
    const uint32_t exponent = math::max<uint32_t>(bit_cast<uint32_t>(largest) >> 23, 80);
    return bit_cast<float>((exponent == 255 ? exponent : exponent - kBias) << 23);
  }
};

// Raises *largest to the largest magnitude in x, whose count is a multiple of 8.
struct LargestMagnitude {
  const BFloat16* x;
  int64_t count;
  float* largest;

  void cpu() const {
    for (int64_t i = 0; i < count; ++i) *largest = std::max(*largest, std::abs(widen(x[i])));
  }
  void cuda() const;
};

// An item is 16 rows of 8 columns, which it transposes in its registers. 256 items in a row, which is a block
// on the GPU, cover 256 rows of 128 columns, so that both results are written in whole cache lines.
template <Fp8Format kFormat>
struct RoundToFp8 {
  static constexpr int kBlockRows = 256, kBlockColumns = 128;
  int64_t rows, padded_rows, columns;
  const BFloat16* x;
  const float *largest, *row_factors;  // the second may be null
  uint8_t *by_rows, *by_columns;       // either may be null
  float* scale;

  int64_t items() const { return 256 * ceil_div(rows, kBlockRows) * ceil_div(columns, kBlockColumns); }

  FT_HOST_DEVICE void operator()(int64_t item) const {
    const float divisor = Fp8<kFormat>::scale_for(*largest);
    if (item == 0) *scale = divisor;
    // A warp takes 64 rows of 64 columns. The last rows go first, as they may still be in cache.
    const int64_t across = ceil_div(columns, kBlockColumns), block = item / 256;
    const int warp = static_cast<int>(item % 256 / 32), lane = static_cast<int>(item % 32);
    const int64_t row =
        ((rows - 1) / kBlockRows - block / across) * kBlockRows + warp / 2 * 64 + lane / 8 * 16;
    const int64_t column = block % across * kBlockColumns + warp % 2 * 64 + lane % 8 * 8;
    if (row < padded_rows && column < columns) round_patch(row, column, 1 / divisor);
  }

  FT_HOST_DEVICE void round_patch(int64_t row, int64_t column, float inverse_scale) const {
    Pack<uint32_t, 4> patch[16] = {};  // pairs of bf16
    float factors[16] = {};
    for (int i = 0; i < 16; ++i) {
      if (row + i >= rows) continue;
      patch[i] = bit_cast<Pack<uint32_t, 4>>(load<8>(x + (row + i) * columns + column));
      factors[i] = row_factors != nullptr ? row_factors[row + i] * inverse_scale : inverse_scale;
    }
    Pack<uint32_t, 2> codes[16];  // four to a word
    for (int i = 0; i < 16; ++i) {
      const auto encode = [&](uint32_t pair) -> uint32_t {
        return Fp8<kFormat>::encode_pair(bit_cast<float>(pair << 16) * factors[i],
                                         bit_cast<float>(pair & 0xFFFF0000) * factors[i]);
      };
      codes[i] = {encode(patch[i].at[0]) | encode(patch[i].at[1]) << 16,
                  encode(patch[i].at[2]) | encode(patch[i].at[3]) << 16};
      if (by_rows != nullptr && row + i < rows)
        store(by_rows + (row + i) * columns + column, bit_cast<Pack<uint8_t, 8>>(codes[i]));
    }
    if (by_columns == nullptr) return;
    for (int j = 0; j < 8; ++j) {
      Pack<uint32_t, 4> down{};
      for (int i = 0; i < 16; ++i) down.at[i / 4] |= (codes[i].at[j / 4] >> j % 4 * 8 & 0xFF) << i % 4 * 8;
      store(by_columns + (column + j) * padded_rows + row, bit_cast<Pack<uint8_t, 16>>(down));
    }
  }
};

}  // namespace ft::detail
