#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace ft {

// A process uses one GPU, and one stream on it: the first that CUDA_VISIBLE_DEVICES leaves, unless a Group
// says.
enum class Device : uint8_t { cpu, cuda };

// Whether this build has CUDA and this machine a GPU that it runs on.
bool cuda_available();
// The GPU if there is one, else the CPU.
Device best_device();
// For people, or "": why this machine's GPU cannot be used, or that it will be slow to start.
const std::string& gpu_note();
// "auto", "cpu" or "cuda". Throws, with the reason, if "cuda" is not available.
Device parse_device(std::string_view name);
std::string_view name_of(Device device);
std::ostream& operator<<(std::ostream& out, Device device);
// For people: "NVIDIA H100 80GB HBM3", or "CPU, 2 threads".
std::string describe(Device device);

// Waits for the device's queued work, and throws if any of it failed.
void synchronize(Device device);

// CPU results repeat bit for bit at a given thread count. The default is OMP_NUM_THREADS, or else the cores
// that the process's affinity mask and CPU quota allow. While other programs hold some of those cores, fewer
// threads run, with the same results.
int thread_count();
void set_thread_count(int threads);

// Makes GPU results repeat bit for bit too, at some cost in attention's backward. Off by default.
bool deterministic();
void set_deterministic(bool on);

}  // namespace ft
