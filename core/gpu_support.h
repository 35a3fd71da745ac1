// Whether Flashtape can use a GPU, decided from the driver's answers alone, so that tests can make those up.
#pragma once

#include <string>

namespace ft::detail::gpu {

// The questions are asked in this order, until one fails.
struct DriverAnswers {
  bool device_node = false;  // the kernel has an NVIDIA device, whether or not CUDA can use it
  int toolkit_version = 0;   // as 12040 for CUDA 12.4
  int driver_version = 0;    // likewise, or 0 if there is no driver
  bool lists_no_gpu = false;
  std::string listing_error{};
  std::string name{};
  int capability = 0;  // 90 for Hopper
  bool virtual_memory = false;
  bool has_no_kernels = false;  // the build has no code that this GPU and driver can load
  std::string loading_error{};  // any other failure to load a kernel
  int kernel_capability = 0;    // that the loaded kernel was compiled for
};

struct Support {
  std::string why_unavailable{};  // empty if the GPU can be used
  std::string note{};             // for a person who expects the GPU to be used, and at once
};

Support judge(const DriverAnswers& answers);
// For a GPU that exists, but cannot be used.
Support refused(const std::string& reason);

bool has_device_node();

}  // namespace ft::detail::gpu
