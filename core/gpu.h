// The CUDA runtime as host code sees it, with no CUDA header. gpu.cu implements it, or gpu_absent.cpp.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "flashtape/core/arena.h"
#include "flashtape/core/error.h"
#include "flashtape/core/gpu_support.h"

struct CUstream_st;

namespace ft::detail::gpu {

struct Properties {
  std::string name;
  int capability;  // 90 for Hopper
  int multiprocessors;
  size_t l2_bytes;
  size_t shared_bytes;  // that a block can have
  int ordinal = 0;      // among the GPUs that CUDA shows
};

// Which of the GPUs to use, counting round if there are fewer. It is read when the GPU is first used. Without
// it, the GPU is the calling thread's current one.
inline std::optional<int> preferred_ordinal;

// The driver is asked once.
const Support& support();
// Empty if there is a usable GPU.
inline const std::string& why_unavailable() { return support().why_unavailable; }

inline void require_available() {
  require(why_unavailable().empty(), "CUDA is not available: ", why_unavailable());
}

// Empty if cuBLASLt loads. It multiplies matrices, and comes with the toolkit, not with the driver.
const std::string& why_no_cublas();

const Properties& properties();
// The same for host code, which may be in a dry run with no GPU.
const Properties& target();
CUstream_st* stream();
void set_stream(CUstream_st* next);
void synchronize();
// Uploads are queued; downloads wait for the stream. Both throw within capture().
void upload(void* device, const void* host, size_t bytes);
void download(void* host, const void* device, size_t bytes);
void set_bytes(void* device, int value, size_t bytes);
// Whether kernels can use this pointer.
bool can_address(const void* pointer);
// Memory on the host that kernels can write to, so that the host can look at it without waiting for them.
std::shared_ptr<void> allocate_pinned(size_t bytes);
std::unique_ptr<Pages> make_pages();

// A point in the stream, and once it has been passed, the milliseconds between two.
std::shared_ptr<void> mark_time();
double milliseconds_between(const std::shared_ptr<void>& first, const std::shared_ptr<void>& second);

// Records the kernels that `work` launches as a CUDA graph; the result replays them. The graph keeps the
// addresses that `work` used, so nothing that is allocated later may live through a replay.
std::function<void()> capture(const std::function<void()>& work);
bool is_capturing();
// Within capture(), records job(0) to job(count - 1) as branches. The first has the highest priority.
void capture_branches(size_t count, const std::function<void(size_t)>& job);
// Makes the rest of such a job wait for the jobs before it. Anywhere else it does nothing.
void await_earlier_branches();

}  // namespace ft::detail::gpu
