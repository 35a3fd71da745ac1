// A template may come from a stranger, so its steps and its memory are metered.
#pragma once

#include <cstdint>
#include <vector>

#include "flashtape/core/error.h"

namespace ft::detail::jinja {

// How deep statements, expressions, calls and values may each be nested.
constexpr int kMostDepth = 200;

// What this thread may still use. It is unlimited while no Allowance exists.
struct Meter {
  int64_t steps = INT64_MAX / 2, bytes = INT64_MAX / 2;
};
inline thread_local Meter meter;

class OverLimit : public Error {
 public:
  using Error::Error;
};

inline void spend(size_t steps) {
  meter.steps -= static_cast<int64_t>(steps);
  if (meter.steps < 0) throw OverLimit("it takes too many steps, as if it looped for ever");
}

// Limits the thread while it exists. Both limits grow with the size of the input.
class Allowance {
 public:
  explicit Allowance(int64_t input_size) {
    meter = {4'000'000 + 100 * input_size, (64 << 20) + 128 * input_size};
  }
  Allowance(const Allowance&) = delete;
  Allowance& operator=(const Allowance&) = delete;
  ~Allowance() { meter = {}; }
};

// The allocator of all strings, lists and dicts. Filling memory takes time, so it spends steps too.
template <class T>
struct Metered {
  using value_type = T;
  static constexpr size_t kOverhead = 96;  // of the heap's block, and of the value that owns it

  Metered() = default;
  template <class U>
  Metered(const Metered<U>& /*other*/) {}

  T* allocate(size_t count) {
    if (count * sizeof(T) + kOverhead > static_cast<size_t>(meter.bytes))
      throw OverLimit("it needs too much memory");
    spend(1 + count * sizeof(T) / 128);
    meter.bytes -= static_cast<int64_t>(count * sizeof(T) + kOverhead);
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* items, size_t count) {
    meter.bytes += static_cast<int64_t>(count * sizeof(T) + kOverhead);
    std::allocator<T>().deallocate(items, count);
  }
  bool operator==(const Metered&) const = default;
};

template <class T>
using Vector = std::vector<T, Metered<T>>;

[[noreturn, gnu::noinline]] inline void refuse_depth() {
  throw OverLimit(join("it nests or recurses more than ", kMostDepth, " deep"));
}

// Counts one level of nesting while it exists.
class Nested {
 public:
  explicit Nested(int& depth) : depth_(depth) {
    if (depth == kMostDepth) refuse_depth();
    ++depth;
  }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested() { --depth_; }

 private:
  int& depth_;
};

}  // namespace ft::detail::jinja
