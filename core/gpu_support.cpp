#include "flashtape/core/gpu_support.h"

#include <unistd.h>

#include <algorithm>

#include "flashtape/core/error.h"

namespace ft::detail::gpu {
namespace {

std::string cuda_version(int number) { return join("CUDA ", number / 1000, '.', number % 1000 / 10); }
std::string capability(int number) { return join("compute capability ", number / 10, '.', number % 10); }

}  // namespace

Support refused(const std::string& reason) { return {reason, "The GPU is not used: " + reason}; }

Support judge(const Build& build, const DriverAnswers& a) {
  if (a.driver_version == 0 && a.device_node)
    return refused("the NVIDIA driver's library, libcuda, was not found");
  if (a.driver_version == 0) return {"no NVIDIA driver was found"};
  if (a.lists_no_gpu) return {"the NVIDIA driver shows no GPU"};
  const std::string versions = join("the driver supports ", cuda_version(a.driver_version),
                                    ", and Flashtape was built with ", cuda_version(build.toolkit_version));
  if (a.driver_version / 1000 < build.toolkit_version / 1000)
    return refused(versions + "; update the driver, or build with an older toolkit");
  if (!a.listing_error.empty()) return refused(a.listing_error);
  if (a.capability < 80)
    return refused(
        join(a.name, " has ", capability(a.capability), ", and the kernels need 8.0 (Ampere) or later"));
  if (!a.virtual_memory)
    return refused(a.name +
                   " does not offer CUDA's virtual memory API, which the allocator needs; on a vGPU, enable "
                   "unified memory");

  // Machine code runs on later GPUs of its own generation. PTX runs on any later GPU, if the driver is new
  // enough.
  const auto is_earlier = [&](int architecture) { return architecture <= a.capability; };
  const auto runs_as_it_is = [&](int architecture) {
    return is_earlier(architecture) && architecture / 10 == a.capability / 10;
  };
  if (std::ranges::any_of(build.architectures, runs_as_it_is)) return {};
  const std::string problem =
      join("this build has no machine code for ", a.name, " (", capability(a.capability), ")");
  const std::string rebuild =
      join(". Build for it with ./run, or with -DCMAKE_CUDA_ARCHITECTURES=", a.capability, "-real");
  if (!build.has_ptx || std::ranges::none_of(build.architectures, is_earlier))
    return refused(problem + rebuild);
  if (a.driver_version < build.toolkit_version)
    return refused(problem + ", and the driver cannot compile its PTX: " + versions + rebuild);
  return {.note = "The driver compiles each kernel on first use, which can take minutes, because " + problem +
                  rebuild};
}

bool has_device_node() { return access("/dev/nvidiactl", F_OK) == 0; }

}  // namespace ft::detail::gpu
