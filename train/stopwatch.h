#pragma once

#include <chrono>

namespace ft::detail {

class Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;

  Stopwatch() = default;
  explicit Stopwatch(Clock::time_point start) : start_(start) {}

  Clock::time_point start() const { return start_; }
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  // From another's start to this one's.
  double seconds_after(const Stopwatch& other) const {
    return std::chrono::duration<double>(start_ - other.start_).count();
  }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace ft::detail
