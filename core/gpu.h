// The CUDA runtime as host code sees it, with no CUDA header. gpu.cu implements it, or gpu_absent.cpp.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "flashtape/core/arena.h"
#include "flashtape/core/error.h"

namespace ft::detail::gpu {

struct Properties {
  std::string name;
  int capability;  // 90 for Hopper
  int multiprocessors;
  size_t l2_bytes;
  size_t shared_bytes;  // that a block can have
};

// Empty if there is a usable GPU.
const std::string& why_unavailable();

inline void require_available() {
  require(why_unavailable().empty(), "CUDA is not available: ", why_unavailable());
}

const Properties& properties();
void synchronize();
// Uploads are queued; downloads wait for the stream.
void upload(void* device, const void* host, size_t bytes);
void download(void* host, const void* device, size_t bytes);
void set_bytes(void* device, int value, size_t bytes);
std::unique_ptr<Pages> make_pages();

// Records the kernels that `work` launches as a CUDA graph; the result replays them. The graph keeps the
// addresses that `work` used, so nothing else may be allocated on the GPU between replays.
std::function<void()> capture(const std::function<void()>& work);

}  // namespace ft::detail::gpu
