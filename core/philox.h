// Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"): 128 random bits from a
// 64-bit key and a 128-bit counter.
#pragma once

#include "flashtape/core/random.h"
#include "flashtape/core/scalar.h"

namespace ft::detail {

struct Bits {
  uint32_t word[4];
};

class Philox {
 public:
  FT_HOST_DEVICE explicit Philox(uint64_t key) : key_(key) {}
  FT_HOST_DEVICE explicit Philox(const random::Stream& stream)
      : key_(stream.key + 0x9E3779B97F4A7C15 * static_cast<uint64_t>(*stream.step)) {}

  FT_HOST_DEVICE Bits operator()(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * a;
      const uint64_t second = uint64_t{0xCD9E8D57} * c;
      a = high(second) ^ b ^ (low(key_) + round * 0x9E3779B9);
      b = low(second);
      c = high(first) ^ d ^ (high(key_) + round * 0xBB67AE85);
      d = low(first);
    }
    return {{a, b, c, d}};
  }

  FT_HOST_DEVICE Bits operator()(uint64_t index) const { return (*this)(low(index), high(index), 0, 0); }

  FT_HOST_DEVICE uint64_t bits64(uint64_t index) const {
    const Bits bits = (*this)(index);
    return uint64_t{bits.word[1]} << 32 | bits.word[0];
  }

 private:
  FT_HOST_DEVICE static uint32_t low(uint64_t x) { return static_cast<uint32_t>(x); }
  FT_HOST_DEVICE static uint32_t high(uint64_t x) { return static_cast<uint32_t>(x >> 32); }

  uint64_t key_;
};

// Four values from a counter, by the Box-Muller transform.
struct DrawNormal {
  random::Stream stream;
  float deviation;
  int64_t count;
  float* out;

  FT_HOST_DEVICE void operator()(int64_t group) const {
    const Bits bits = Philox(stream)(group);
    for (int j = 0; j < 4; j += 2) {
      const float uniform = static_cast<float>((bits.word[j] >> 8) + 1) * 0x1p-24F;  // in (0, 1]
      const float radius = deviation * std::sqrt(-2 * std::log(uniform));
      const float angle = static_cast<float>(bits.word[j + 1] >> 8) * 0x1p-24F * 6.28318531F;
      if (4 * group + j < count) out[4 * group + j] = radius * std::cos(angle);
      if (4 * group + j + 1 < count) out[4 * group + j + 1] = radius * std::sin(angle);
    }
  }
};

struct DrawUniform {
  random::Stream stream;
  float low, width, largest;
  float* out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const float unit = static_cast<float>(Philox(stream)(i).word[0] >> 8) * 0x1p-24F;
    out[i] = math::min(std::fma(unit, width, low), largest);
  }
};

struct DrawInteger {
  random::Stream stream;
  uint64_t bound;
  int32_t* out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    out[i] = static_cast<int32_t>(Philox(stream).bits64(i) % bound);
  }
};

}  // namespace ft::detail
