// What the lessons share: a way to check a claim, and a main that fails if a claim did.
#pragma once

#include <flashtape/flashtape.h>

#include <cmath>
#include <cstdio>
#include <vector>

inline int failed_checks = 0;

inline void check(bool holds, const char* claim) {
  std::printf("%s: %s\n", holds ? "ok" : "FAILED", claim);
  if (!holds) ++failed_checks;
}

// The largest difference between two elements. It is NaN if any is, so that `< tolerance` fails.
inline double distance(const std::vector<double>& a, const ft::Tensor& tensor) {
  const std::vector<double> b = tensor.to_vector<double>();
  ft::require(a.size() == b.size(), "distance: ", a.size(), " values against ", tensor);
  double largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double difference = std::abs(a[i] - b[i]);
    if (difference > largest || std::isnan(difference)) largest = difference;
  }
  return largest;
}

// Returns the exit code that ctest and ./run take to mean "skipped".
inline int skip_for_lack_of_a_gpu() {
  std::puts("skipped: lesson 6's program and exercise 6b need an NVIDIA GPU and a CUDA toolkit");
  return 77;
}

inline int run_lesson(void (*lesson)()) try {
  lesson();
  return failed_checks == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
