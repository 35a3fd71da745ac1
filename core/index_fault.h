// How a kernel reports an index that is out of range. On the GPU, checking first would need a blocking read,
// so the kernel raises a flag in pinned memory and the next synchronisation throws.
#pragma once

#include <utility>

#include "flashtape/core/kernel.h"

namespace ft::detail {

struct IndexFault {
  const char* what = nullptr;  // a host string, as "embedding: id"; kernels only copy the pointer
  int64_t index = 0;
  int64_t size = 0;  // If this is negative, `what` is the whole message.

  void throw_if_raised() {
    if (what == nullptr) return;
    if (size < 0) fail(std::exchange(what, nullptr));
    fail(std::exchange(what, nullptr), " ", index, " is outside [0, ", size, ")");
  }
};

namespace gpu {
IndexFault* index_fault();
}

// A kernel's argument: whether an index is in [0, size), raising the fault if it is not.
class IndexCheck {
 public:
  IndexCheck(const char* what, int64_t size, Device device) : what_(what), size_(size), fault_(&on_cpu()) {
    if constexpr (kBuiltWithCuda) {
      if (device == Device::cuda && !dry_run()) fault_ = gpu::index_fault();
    }
  }

  FT_HOST_DEVICE bool operator()(int64_t index) const {
    if (0 <= index && index < size_) return true;
    *fault_ = {what_, index, size_};
    return false;
  }

  // For any other fault in a kernel's data. `message` is a host string.
  FT_HOST_DEVICE void raise(const char* message) const { *fault_ = {message, 0, -1}; }

  // Call after the kernel: the CPU's fault is thrown at once.
  static void finish() { on_cpu().throw_if_raised(); }

 private:
  static IndexFault& on_cpu() {
    thread_local IndexFault fault;
    return fault;
  }

  const char* what_;
  int64_t size_;
  IndexFault* fault_;
};

}  // namespace ft::detail
