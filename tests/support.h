#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <string>

#include "flashtape/core/gpu.h"
#include "flashtape/flashtape.h"

// A test that shows as skipped where there is no GPU.
#define GPU_TEST(name) TEST_CASE(name " [gpu]" * doctest::skip(!ft::cuda_available()))

#define HOPPER_TEST(name)   \
  TEST_CASE(name " [gpu]" * \
            doctest::skip(!ft::cuda_available() || ft::detail::gpu::properties().capability != 90))

// One test for each device; the body sees `device`.
#define DEVICE_TEST(name) DEVICE_TEST_NAMED(name, DOCTEST_ANONYMOUS(device_test_))
#define DEVICE_TEST_NAMED(name, function)        \
  static void function(ft::Device);              \
  TEST_CASE(name) { function(ft::Device::cpu); } \
  GPU_TEST(name) { function(ft::Device::cuda); } \
  static void function(ft::Device device)

// The expression throws an ft::Error whose message has `text` in it.
#define CHECK_ERROR(expression, text)                                             \
  do {                                                                            \
    const std::string message = test::error_of([&] { (void)(expression); });      \
    CHECK_MESSAGE(message.find(text) != std::string::npos, "it said: ", message); \
  } while (false)

namespace test {

using namespace ft;

#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
constexpr bool kUnderAddressSanitizer = true;  // which reserves terabytes of addresses
#else
constexpr bool kUnderAddressSanitizer = false;
#endif

inline memory::DebugOptions debug_options() {
  return {.poison = true, .isolate = std::getenv("FLASHTAPE_TEST_ISOLATE") != nullptr};
}

template <class F>
std::string error_of(const F& f) {
  try {
    f();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

// Infinite if either has a NaN.
inline double largest_difference(const std::vector<double>& a, const std::vector<double>& b) {
  REQUIRE(a.size() == b.size());
  double largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] != b[i]) largest = std::isnan(a[i] - b[i]) ? INFINITY : std::max(largest, std::abs(a[i] - b[i]));
  }
  return largest;
}

inline double largest_difference(const Tensor& a, const Tensor& b) {
  REQUIRE(a.shape() == b.shape());
  return largest_difference(a.to_vector<double>(), b.to_vector<double>());
}

// The largest magnitude, which tolerances are multiples of. It must be finite, or they would let anything
// pass.
inline double scale_of(const std::vector<double>& values) {
  const double largest = largest_difference(values, std::vector<double>(values.size()));
  REQUIRE(std::isfinite(largest));
  return largest;
}

inline bool all_finite(const Tensor& x) {
  return std::ranges::all_of(x.to_vector<double>(), [](double value) { return std::isfinite(value); });
}

inline double epsilon_of(DType dtype) {
  return dtype == DType::bf16  ? 0x1p-7
         : dtype == DType::f16 ? 0x1p-10
         : dtype == DType::f32 ? 0x1p-23
                               : 0x1p-52;
}

inline Tensor floats(const std::vector<float>& values, const Shape& shape, Device device = Device::cpu) {
  return Tensor::from(values, shape, device);
}

inline NamedTensors named(const Batch& batch) {
  return {{"inputs", batch.inputs}, {"targets", batch.targets}};
}

// A copy that shares the model's parameters, as a Trainer takes it.
inline std::shared_ptr<Gpt> shared(const Gpt& model) { return std::make_shared<Gpt>(model); }

// Seeded choices for property tests.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  int between(int64_t least, int64_t most) {
    return static_cast<int>(least + engine_() % (most - least + 1));
  }
  bool one_in(int n) { return between(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937 engine_;
};

// A folder that is removed when this ends.
class TempFolder {
 public:
  TempFolder() {
    std::string name = std::filesystem::temp_directory_path() / "flashtape-test-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() { std::filesystem::remove_all(path_); }

  std::string operator/(const std::string& name) const { return path_ / name; }
  std::string write(const std::string& name, const std::string& bytes) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << bytes;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

inline std::string bytes_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

// Text that a small model learns quickly: words drawn from a short list.
inline std::string wordy_text(int words) {
  Dice dice(1);
  std::string text;
  for (int i = 0; i < words; ++i)
    text += dice.pick({"tape ", "flash ", "query ", "naïve ", "注意 ", "key\n"});
  return text;
}

// A file in the folder that FLASHTAPE_TEST_DATA names, or "".
inline std::string data_file(const std::string& name) {
  const char* folder = std::getenv("FLASHTAPE_TEST_DATA");
  return folder != nullptr && std::filesystem::exists(folder + ("/" + name)) ? folder + ("/" + name) : "";
}

}  // namespace test
