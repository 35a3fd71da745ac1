// The devices that tensors live on, and the process-wide settings for CPU threads and determinism.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace ft {

// A process uses one GPU, and one stream on it at a time. That GPU is the first in CUDA_VISIBLE_DEVICES,
// unless Group::world() assigns another, or the program has called cudaSetDevice() before Flashtape's first
// use of it.
enum class Device : uint8_t { cpu, cuda };

// Whether this build has CUDA and this machine has a GPU that the build can run on.
bool cuda_available();
// The GPU if there is one and cuBLAS is installed, else the CPU.
Device best_device();
// A message for the user that says why this machine's GPU cannot be used, or that it will be slow to start.
// It is empty if there is nothing to say.
const std::string& gpu_note();
// Accepts "auto", "cpu" or "cuda". Throws, with the reason, if "cuda" is not available.
Device parse_device(std::string_view name);
std::string_view name_of(Device device);
std::ostream& operator<<(std::ostream& out, Device device);
// A description for the user, such as "NVIDIA H100 80GB HBM3" or "CPU, 2 threads".
std::string describe(Device device);

// Waits for the device's queued work, and throws if any of it failed.
void synchronize(Device device);

// CPU results repeat bit for bit at a given thread count. The default is OMP_NUM_THREADS, or else the cores
// that the process's affinity mask and CPU quota allow. While other programs hold some of those cores, fewer
// threads run, with the same results.
int thread_count();
void set_thread_count(int threads);

// Deterministic mode makes GPU results repeat bit for bit too, but slows attention's backward pass. It is off
// by default.
bool deterministic();
void set_deterministic(bool on);

}  // namespace ft
