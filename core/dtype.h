// The element types of tensors, and the C++ types that correspond to them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

namespace ft {

// f64 exists on the CPU only. The 16-bit types are for storage: arithmetic on them is done in f32.
enum class DType : uint8_t { f32, bf16, f16, f64, i32, boolean };

size_t size_of(DType dtype);  // bytes per element
bool is_floating(DType dtype);
std::string_view name_of(DType dtype);
DType parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

// The type that sums, statistics and parameter gradients of `dtype` are kept in.
inline DType accumulator_of(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

// Elements of bf16 and f16 tensors, as stored. Tensor::to converts them.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, BFloat16> || std::is_same_v<T, Float16> ||
                    std::is_same_v<T, double> || std::is_same_v<T, int32_t> || std::is_same_v<T, bool>,
                "A tensor's elements are float, double, BFloat16, Float16, int32_t or bool, and not const.");
  if constexpr (std::is_same_v<T, float>) return DType::f32;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::bf16;
  if constexpr (std::is_same_v<T, Float16>) return DType::f16;
  if constexpr (std::is_same_v<T, double>) return DType::f64;
  if constexpr (std::is_same_v<T, int32_t>) return DType::i32;
  if constexpr (std::is_same_v<T, bool>) return DType::boolean;
}

}  // namespace ft
