// gpu.h for builds without CUDA: every request says why it cannot be met.
#include "flashtape/core/gpu.h"

namespace ft::detail::gpu {
namespace {

[[noreturn]] void refuse() { fail("CUDA is not available: ", why_unavailable()); }

}  // namespace

const Support& support() {
  static const std::string reason = "this build of Flashtape is for the CPU only, because "
#include "flashtape/why_no_cuda.inc"  // written by CMake
      ;
  static const Support result = has_device_node() ? refused(reason) : Support{reason};
  return result;
}

const std::string& why_no_cublas() { refuse(); }
const Properties& properties() { refuse(); }
CUstream_st* stream() { refuse(); }
void set_stream(CUstream_st*) { refuse(); }
void synchronize() { refuse(); }
void upload(void*, const void*, size_t) { refuse(); }
void download(void*, const void*, size_t) { refuse(); }
void set_bytes(void*, int, size_t) { refuse(); }
bool can_address(const void*) { refuse(); }
std::shared_ptr<void> allocate_pinned(size_t) { refuse(); }
std::unique_ptr<Pages> make_pages() { refuse(); }
std::shared_ptr<void> mark_time() { refuse(); }
double milliseconds_between(const std::shared_ptr<void>&, const std::shared_ptr<void>&) { refuse(); }
bool is_capturing() { refuse(); }
void capture_branches(size_t, const std::function<void(size_t)>&) { refuse(); }
void await_earlier_branches() {}
std::function<void()> capture(const std::function<void()>&) { refuse(); }

}  // namespace ft::detail::gpu
