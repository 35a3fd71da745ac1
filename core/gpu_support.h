// Whether Flashtape can use a GPU, decided from the driver's answers alone, so that tests can make those up.
#pragma once

#include <string>
#include <vector>

namespace ft::detail::gpu {

// What this build has for GPUs.
struct Build {
  int toolkit_version;             // as 12040 for CUDA 12.4
  std::vector<int> architectures;  // as 90 for Hopper
  bool has_ptx;                    // which the driver can compile for later GPUs
};

// The questions are asked in this order, until one fails.
struct DriverAnswers {
  bool device_node = false;  // the kernel has an NVIDIA device, whether or not CUDA can use it
  int driver_version = 0;    // the latest CUDA that it supports, or 0 if there is no driver
  bool lists_no_gpu = false;
  std::string listing_error{};
  std::string name{};
  int capability = 0;
  bool virtual_memory = false;
};

struct Support {
  std::string why_unavailable{};  // empty if the GPU can be used
  std::string note{};             // for a person who expects the GPU to be used, and at once
};

Support judge(const Build& build, const DriverAnswers& answers);
// For a GPU that exists, but cannot be used.
Support refused(const std::string& reason);

bool has_device_node();

}  // namespace ft::detail::gpu
