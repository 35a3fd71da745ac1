// Arithmetic on single elements, for code that is written once for both devices. The CPU versions have no
// branch or call, so that loops over them vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "flashtape/core/dtype.h"

#ifdef __CUDACC__
#define FT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FT_HOST_DEVICE [[gnu::always_inline]] inline
#endif

#ifdef __CUDA_ARCH__
#define FT_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define FT_DO_NOT_UNROLL
#endif

namespace ft::detail {

// The type that arithmetic on stored type T is done in.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class R>
constexpr R kInfinity = std::numeric_limits<R>::infinity();

template <class To, class From>
FT_HOST_DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// A stored value as the type that arithmetic uses.
template <class T>
FT_HOST_DEVICE T widen(T x) {
  return x;
}

FT_HOST_DEVICE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

FT_HOST_DEVICE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
#else
  const uint32_t magnitude = x.bits & 0x7FFFU;
  const float finite = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                         : bit_cast<float>((magnitude << 13) + (112U << 23));
  const uint32_t bits = magnitude >= 0x7C00 ? magnitude << 13 | 0x7F800000 : bit_cast<uint32_t>(finite);
  return bit_cast<float>(bits | (x.bits & 0x8000U) << 16);
#endif
}

// A value as stored type T, rounded to nearest even.
template <class T, class R>
FT_HOST_DEVICE T narrow(R x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto y = static_cast<float>(x);
#if __CUDA_ARCH__ >= 800  // A user's formula may be compiled for nvcc's default, which is older.
    T result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(y));
    return result;
#else
    const auto bits = bit_cast<uint32_t>(y);
    return {static_cast<uint16_t>(y != y ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
#endif
  } else if constexpr (std::is_same_v<T, Float16>) {
    const auto y = static_cast<float>(x);
#ifdef __CUDA_ARCH__
    T result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(y));
    return result;
#else
    // Adding a power of two that is 2^13 times larger makes the FPU round to f16's last place.
    const uint32_t magnitude = bit_cast<uint32_t>(y) & 0x7FFFFFFF;
    const uint32_t exponent = magnitude >> 23 < 113 ? 113 : magnitude >> 23;
    const uint32_t shifter = (exponent + 13) << 23;
    const uint32_t units =
        bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(shifter)) - shifter;
    const uint32_t bits = y != y ? 0x7E00 : exponent > 142 ? 0x7C00 : ((exponent - 113) << 10) + units;
    return {static_cast<uint16_t>(bits | (bit_cast<uint32_t>(y) >> 16 & 0x8000))};
#endif
  } else {
    return static_cast<T>(x);
  }
}

// A number as a type whose sums and products cannot overflow: integers wrap around.
template <class R>
FT_HOST_DEVICE auto wrapping(R x) {
  return static_cast<std::conditional_t<std::is_integral_v<R>, uint32_t, R>>(x);
}

// V neighbouring elements, which the GPU moves in one access.
template <class T, int V>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T at[V];
};

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

template <int V, class T>
FT_HOST_DEVICE Pack<T, V> load(const T* from) {
  return *reinterpret_cast<const Pack<T, V>*>(from);
}

template <class T, int V>
FT_HOST_DEVICE void store(T* to, const Pack<T, V>& pack) {
  *reinterpret_cast<Pack<T, V>*>(to) = pack;
}

namespace math {

template <class R>
FT_HOST_DEVICE R max(R a, R b) {
  return a > b ? a : b;
}

template <class R>
FT_HOST_DEVICE R min(R a, R b) {
  return a < b ? a : b;
}

template <class R>
FT_HOST_DEVICE bool is_nan(R x) {
  return x != x;  // NOLINT(misc-redundant-expression): std::isnan takes no integers on the GPU
}

// glibc has vector versions of these functions, which GCC uses in a loop if a declaration says so.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__CUDACC__) && \
    (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 35)
#define FT_FROM_LIBM(name, parameters) \
  [[gnu::simd("notinbranch"), gnu::const]] float name parameters noexcept asm(#name "f");
#else
#define FT_FROM_LIBM(name, parameters)
#endif
#define FT_MATH(name)          \
  FT_FROM_LIBM(name, (float))  \
  template <class R>           \
  FT_HOST_DEVICE R name(R x) { \
    return std::name(x);       \
  }
FT_MATH(log)
FT_MATH(log1p)
FT_MATH(sin)
FT_MATH(cos)
FT_FROM_LIBM(pow, (float, float))
#undef FT_MATH
#undef FT_FROM_LIBM

template <class R>
FT_HOST_DEVICE R pow(R x, R exponent) {
  return std::pow(x, exponent);
}

// Unlike std::sqrt and std::abs, these are inlined into a function that has other compiler options.
FT_HOST_DEVICE float sqrt(float x) { return ::sqrtf(x); }
FT_HOST_DEVICE double sqrt(double x) { return ::sqrt(x); }
FT_HOST_DEVICE float abs(float x) { return ::fabsf(x); }
FT_HOST_DEVICE double abs(double x) { return ::fabs(x); }

FT_HOST_DEVICE double exp(double x) { return std::exp(x); }

// Within a few units in the last place. Results under 2e-38 are flushed to zero.
FT_HOST_DEVICE float exp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
  return x;
#else
  // x = n ln 2 + r, so exp x = 2^(n-1) * 2 exp r. Adding 1.5 * 2^23 rounds n into the low bits, where it
  // becomes an exponent; at the two bounds that gives 0 and an overflow. ln 2 comes in two parts, of which
  // the first multiplies exactly. The series is minimax on |r| <= ln 2 / 2.
  constexpr float kLog2E = 1.44269504F, kShift = 0x1.8p23F + 126;
  x = min(89.F, max(-87.5F, x));
  const float shifted = x * kLog2E + kShift, n = shifted - kShift;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float series =
      2 +
      r * (1.99999949F + r * (0.999983006F + r * (0.333352715F + r * (0.0837958617F + r * 0.0165806296F))));
  return series * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
#endif
}

// Unless kExact, the GPU's own, which has 11 bits.
template <bool kExact = true, class R>
FT_HOST_DEVICE R tanh(R x) {
#ifdef __CUDA_ARCH__
  auto y = static_cast<float>(x);  // The GPU runs no f64 code, though nvcc compiles some.
  if constexpr (kExact) return tanhf(y);
  asm("tanh.approx.f32 %0, %0;" : "+f"(y));
  return y;
#else
  if constexpr (std::is_same_v<R, double>) return std::tanh(x);
  // Near 0, where the exponential form cancels, Lambert's continued fraction.
  const R y = x * x, far = 1 - 2 / (exp(2 * abs(x)) + 1);
  return y < 1   ? x - x * y * (3465 + y * (189 + y)) / (10395 + y * (4725 + y * (210 + y)))
         : x < 0 ? -far
                 : far;
#endif
}

template <class R>
FT_HOST_DEVICE R reciprocal(R x) {
#ifdef __CUDA_ARCH__
  auto y = static_cast<float>(x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
#else
  return 1 / x;
#endif
}

template <class R>
FT_HOST_DEVICE R sigmoid(R x) {
  return reciprocal(1 + exp(-x));
}

// The standard normal distribution function. For a float, the tail is the density times a series in t, which
// is a minimax fit to within 4e-9.
FT_HOST_DEVICE double normal_cdf(double x) { return std::erfc(x * -0.7071067811865476) / 2; }
FT_HOST_DEVICE float normal_cdf(float x) {
  const float t = reciprocal(1 + 0.276F * abs(x));
  const float series =
      0.117624221F +
      t * (0.0467229067F + t * (0.322148029F + t * (-0.313854717F + t * (0.440810663F - t * 0.113451106F))));
  const float tail = t * series * exp(-x * x / 2);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace math
}  // namespace ft::detail
