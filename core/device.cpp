#include "flashtape/core/device.h"

#include <unistd.h>

#include <cstdio>

#include "flashtape/core/cuda_stream.h"
#include "flashtape/core/error.h"
#include "flashtape/core/gpu.h"
#include "flashtape/core/memory.h"

namespace ft {
namespace {

#ifdef __x86_64__
// Runs before any other initialiser and uses baseline instructions only, so that a binary built for a newer
// processor explains itself instead of dying of SIGILL.
[[gnu::constructor(101), gnu::target("arch=x86-64")]] void check_processor() {
  __builtin_cpu_init();
  const char* missing = nullptr;
#ifdef __AVX512BF16__
  if (!__builtin_cpu_supports("avx512bf16")) missing = "AVX-512 BF16";
#endif
#ifdef __AVX512VBMI__
  if (!__builtin_cpu_supports("avx512vbmi")) missing = "AVX-512 VBMI";
#endif
#ifdef __AVX512VL__
  if (!__builtin_cpu_supports("avx512vl")) missing = "AVX-512";
#endif
#ifdef __AVX2__
  if (!__builtin_cpu_supports("avx2")) missing = "AVX2";
#endif
#ifdef __FMA__
  if (!__builtin_cpu_supports("fma")) missing = "FMA";
#endif
#ifdef __AVX__
  if (!__builtin_cpu_supports("avx")) missing = "AVX";
#endif
  if (missing == nullptr) return;
  std::fputs("flashtape: this build needs a processor with ", stderr);
  std::fputs(missing, stderr);
  std::fputs("; build Flashtape from source on this machine, or with -DFLASHTAPE_CPU_ARCH=x86-64\n", stderr);
  _exit(1);
}
#endif

bool be_deterministic = false;

}  // namespace

bool deterministic() { return be_deterministic; }
void set_deterministic(bool on) { be_deterministic = on; }

bool cuda_available() { return detail::gpu::why_unavailable().empty(); }

Device best_device() {
  return cuda_available() && detail::gpu::why_no_cublas().empty() ? Device::cuda : Device::cpu;
}

const std::string& gpu_note() {
  using namespace detail::gpu;
  static const std::string note =
      cuda_available() && !why_no_cublas().empty() ? refused(why_no_cublas()).note : support().note;
  return note;
}

std::string_view name_of(Device device) { return device == Device::cpu ? "cpu" : "cuda"; }
std::ostream& operator<<(std::ostream& out, Device device) { return out << name_of(device); }

Device parse_device(std::string_view name) {
  if (name == "auto") return best_device();
  if (name == "cpu") return Device::cpu;
  require(name == "cuda", "unknown device '", name, "': expected auto, cpu or cuda");
  if (!detail::dry_run()) detail::gpu::require_available();
  return Device::cuda;
}

const detail::gpu::Properties& detail::gpu::target() {
  static const Properties assumed{"an H100, as assumed", 90, 132, 50 << 20, 227 << 10};
  return dry_run() && !cuda_available() ? assumed : properties();
}

std::string describe(Device device) {
  if (device == Device::cuda) return detail::gpu::target().name;
  return detail::join("CPU, ", thread_count(), thread_count() == 1 ? " thread" : " threads");
}

int cuda_device() { return detail::gpu::properties().ordinal; }
cudaStream_t cuda_stream() { return detail::gpu::stream(); }
void set_cuda_stream(cudaStream_t stream) { detail::gpu::set_stream(stream); }

void synchronize(Device device) {
  if (device == Device::cuda && !detail::dry_run()) detail::gpu::synchronize();
}

}  // namespace ft
