#pragma once

#include "flashtape/train/tasks/settings.h"

namespace ft::detail {

// Applies settings to the process while it lives, and then restores what they changed.
class ScopedSettings {
 public:
  explicit ScopedSettings(const Settings& settings)
      : device_(settings.compute().device),
        memory_limit_(memory::limit(device_)),
        sets_threads_(settings.threads.has_value()) {
    settings.apply();
  }
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
  ~ScopedSettings() {
    memory::set_limit(device_, memory_limit_);
    if (sets_threads_) set_thread_count(threads_);
    set_deterministic(deterministic_);
  }

 private:
  Device device_;
  size_t memory_limit_;
  bool sets_threads_;
  int threads_ = thread_count();
  bool deterministic_ = deterministic();
  random::ScopedState random_;
};

}  // namespace ft::detail
