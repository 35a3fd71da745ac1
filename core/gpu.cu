#include <cuda.h>

#include <atomic>
#include <exception>
#include <utility>
#include <vector>

#include "flashtape/core/gpu.cuh"
#include "flashtape/core/index_fault.h"

namespace ft::detail::gpu {
namespace {

int ordinal = 0;
std::atomic<cudaStream_t> callers_stream = nullptr;  // until set_stream()
thread_local cudaStream_t branch_stream = nullptr;

// A lower number is a higher priority.
cudaStream_t make_stream(int priority) {
  require_available();
  check(cudaSetDevice(ordinal), "choosing a GPU");
  cudaStream_t created{};
  check(cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, priority), "creating a stream");
  return created;
}

cudaStream_t main_stream() {
  static const cudaStream_t own = make_stream(/*priority=*/-1);
  const cudaStream_t callers = callers_stream;
  return callers != nullptr ? callers : own;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status), "asking about a graph");
  return status != cudaStreamCaptureStatusNone;
}

// What is queued on `later` from now on waits for what `earlier` has so far.
void order(cudaStream_t earlier, cudaStream_t later) {
  cudaEvent_t event{};
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, earlier), "recording an event");
  check(cudaStreamWaitEvent(later, event), "waiting for an event");
}

cudaDeviceProp device_properties() {
  cudaDeviceProp result{};
  check(cudaGetDeviceProperties(&result, ordinal), "reading the GPU's properties");
  return result;
}

// No kernel is loaded to find this out: programs ask in static initialisers, before the kernels are
// registered.
Build this_build() {
  Build build{CUDART_VERSION, {__CUDA_ARCH_LIST__}, FLASHTAPE_WITH_PTX != 0};
  for (int& architecture : build.architectures) architecture /= 10;
  return build;
}

DriverAnswers ask_driver() {
  DriverAnswers answers{.device_node = has_device_node()};
  if (cudaDriverGetVersion(&answers.driver_version) != cudaSuccess || answers.driver_version == 0)
    return answers;
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    answers.lists_no_gpu = status == cudaErrorNoDevice;
    answers.listing_error = cudaGetErrorString(status);
    return answers;
  }
  check(cudaGetDevice(&ordinal), "asking for the GPU");
  ordinal = preferred_ordinal.value_or(ordinal) % count;
  const cudaDeviceProp device = device_properties();
  answers.name = device.name;
  answers.capability = device.major * 10 + device.minor;
  int virtual_memory = 0;
  FT_DRIVER(cuDeviceGetAttribute)
  (&virtual_memory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, ordinal);
  answers.virtual_memory = virtual_memory != 0;
  return answers;
}

// Code that was compiled for an older GPU does not wait for the kernel before it, even on a newer one. Graphs
// can hold early launches from CUDA 12.3 on.
bool can_launch_early(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "looking up a kernel");
  int driver_version = 0;
  check(cudaDriverGetVersion(&driver_version), "reading the driver's version");
  return attributes.ptxVersion >= 90 && std::min(driver_version, CUDART_VERSION) >= 12030;
}

// One range of addresses, backed by physical memory piece by piece as the arena grows.
class GpuPages final : public Pages {
 public:
  GpuPages() {
    stream();                    // creates the context that the driver calls need
    size_t free = 0, total = 0;  // other programs may hold some
    check(cudaMemGetInfo(&free, &total), "reading the GPU's memory size");
    capacity_ = std::max(free / kGranule, size_t{1}) * kGranule;
    require(FT_DRIVER(cuMemAddressReserve)(&base_, capacity_, 0, 0, 0) == CUDA_SUCCESS,
            "CUDA: cannot reserve addresses for the GPU's memory");
  }

  void* address(size_t offset, size_t /*bytes*/) const override {
    return reinterpret_cast<void*>(base_ + offset);
  }
  size_t capacity() const override { return capacity_; }

  bool grow(size_t from, size_t to) override {
    CUmemAllocationProp kind{};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
    const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle piece{};
    if (FT_DRIVER(cuMemCreate)(&piece, to - from, &kind, 0) != CUDA_SUCCESS) return false;
    const bool mapped = FT_DRIVER(cuMemMap)(base_ + from, to - from, 0, piece, 0) == CUDA_SUCCESS;
    FT_DRIVER(cuMemRelease)(piece);  // the mapping keeps the memory
    if (!mapped) return false;
    if (FT_DRIVER(cuMemSetAccess)(base_ + from, to - from, &access, 1) != CUDA_SUCCESS) {
      FT_DRIVER(cuMemUnmap)(base_ + from, to - from);
      return false;
    }
    starts_.push_back(from);
    return true;
  }

  size_t shrink(size_t from, size_t to) override {
    synchronize();
    for (; !starts_.empty() && starts_.back() >= to; starts_.pop_back()) {
      FT_DRIVER(cuMemUnmap)(base_ + starts_.back(), from - starts_.back());
      from = starts_.back();
    }
    return from;
  }

  void* allocate_alone(size_t bytes) override {
    void* block = nullptr;
    cudaMalloc(&block, bytes);
    if (const cudaError_t status = cudaGetLastError(); status != cudaErrorMemoryAllocation)
      check(status, "allocating");
    return block;
  }
  void free_alone(void* block) override { cudaFree(block); }

 private:
  CUdeviceptr base_ = 0;
  size_t capacity_ = 0;
  std::vector<size_t> starts_;  // of the mapped pieces, which can be unmapped only whole
};

}  // namespace

const Support& support() {
  static const Support result = judge(this_build(), ask_driver());
  return result;
}

const Properties& properties() {
  static Properties result = [] {  // Tests change it, to stand for a smaller GPU.
    require_available();
    const cudaDeviceProp device = device_properties();
    return Properties{device.name,
                      device.major * 10 + device.minor,
                      device.multiProcessorCount,
                      size_t(device.l2CacheSize),
                      device.sharedMemPerBlockOptin,
                      ordinal};
  }();
  return result;
}

cudaStream_t stream() { return branch_stream != nullptr ? branch_stream : main_stream(); }

// The allocator hands a freed block out again at once, so all work must run in one order, on whatever
// streams.
void set_stream(cudaStream_t next) {
  if (next == nullptr) next = cudaStreamLegacy;  // which means the same to every compiler setting
  const cudaStream_t last = main_stream();
  require(!is_capturing(last) && !is_capturing(next),
          "set_cuda_stream: a CUDA graph is being recorded, and would keep addresses that Flashtape reuses");
  if (next != last) order(last, next);
  callers_stream = next;
}

void launch_with_arguments(const void* kernel, const Grid& grid, const void** arguments, bool early,
                           Launcher* launcher) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT_MAX, "CUDA: a kernel needs ", grid.blocks, " blocks, over the limit of 2^31");
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{unsigned(grid.blocks), grid.threads, grid.shared_bytes, stream(), &overlap, 0};
  if (grid.shared_bytes > 48 * 1024) {
    require(grid.shared_bytes <= properties().shared_bytes, "CUDA: a kernel needs ", grid.shared_bytes,
            " bytes of shared memory, and this GPU gives a block ", properties().shared_bytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(grid.shared_bytes)),
          "raising a kernel's shared memory");
  }
  if (early) {
    static const bool is_possible = can_launch_early(kernel);  // These kernels are all compiled alike.
    config.numAttrs = is_possible ? 1 : 0;
  }
  check(launcher(&config, kernel, const_cast<void**>(arguments)), "launching a kernel");
}

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  require(function != nullptr, "CUDA: the driver has no ", name);
  return function;
}

const SharedLibrary& cublas() {
  static const std::string file = join("libcublasLt.so.", CUDART_VERSION / 1000);
  static const SharedLibrary library{file, join(FLASHTAPE_CUDA_LIBRARY_FOLDER, "/", file)};
  return library;
}

const std::string& why_no_cublas() {
  static const std::string reason =
      cublas().error().empty()
          ? ""
          : join("matrix products need the cuBLAS of CUDA ", CUDART_VERSION / 1000, ", which does not load (",
                 cublas().error(), "); install it, or put its folder in LD_LIBRARY_PATH");
  return reason;
}

bool can_address(const void* pointer) {
  stream();  // chooses the GPU
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "looking up a pointer");
  return attributes.devicePointer == pointer;
}

std::shared_ptr<void> allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocating pinned memory");
  return {memory, cudaFreeHost};
}

IndexFault* index_fault() {
  static auto* const memory = new std::shared_ptr(allocate_pinned(sizeof(IndexFault)));  // never freed
  static auto* const fault = new (memory->get()) IndexFault{};
  return fault;
}

bool is_capturing() { return is_capturing(stream()); }

// A graph would replay an upload from memory that has since been freed, and cannot wait for a download.
static void require_no_capture() {
  require(!is_capturing(),
          "a step that is replayed as a CUDA graph cannot copy between the host and the GPU, as item(), "
          "to_vector() "
          "and Tensor::from do; put that data in the batch, or turn the graph off (--no-graph)");
}

void synchronize() {
  check(cudaStreamSynchronize(stream()), "running queued kernels");
  index_fault()->throw_if_raised();
}

void upload(void* device, const void* host, size_t bytes) {
  require_no_capture();
  check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream()), "copying to the GPU");
}

void download(void* host, const void* device, size_t bytes) {
  require_no_capture();
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream()), "copying from the GPU");
  synchronize();
}

void set_bytes(void* device, int value, size_t bytes) {
  check(cudaMemsetAsync(device, value, bytes, stream()), "filling memory");
}

std::unique_ptr<Pages> make_pages() { return std::make_unique<GpuPages>(); }

std::shared_ptr<void> mark_time() {
  cudaEvent_t event{};
  check(cudaEventCreate(&event), "creating an event");
  std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream()), "recording an event");
  return owner;
}

double milliseconds_between(const std::shared_ptr<void>& first, const std::shared_ptr<void>& second) {
  float ms = 0;
  check(cudaEventSynchronize(cudaEvent_t(second.get())), "waiting for an event");
  check(cudaEventElapsedTime(&ms, cudaEvent_t(first.get()), cudaEvent_t(second.get())), "timing events");
  return ms;
}

std::function<void()> capture(const std::function<void()>& work) {
  // The default stream cannot record, so our own stands in for it. Nothing runs meanwhile.
  const cudaStream_t callers = callers_stream;
  if (callers == cudaStreamLegacy) callers_stream = nullptr;
  const std::shared_ptr<void> on_exit(nullptr, [&](void*) { callers_stream = callers; });
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "starting a graph");
  cudaGraph_t graph{};
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream(), &graph), "ending a graph");
  cudaGraphExec_t built{};
  const cudaError_t status = cudaGraphInstantiate(&built, graph, cudaGraphInstantiateFlagUseNodePriority);
  cudaGraphDestroy(graph);
  check(status, "building a graph");
  const std::shared_ptr<CUgraphExec_st> owner(built, cudaGraphExecDestroy);
  return [owner] { check(cudaGraphLaunch(owner.get(), stream()), "replaying a graph"); };
}

void capture_branches(size_t count, const std::function<void(size_t)>& job) {
  static std::vector<cudaStream_t> others;
  while (others.size() + 1 < count) others.push_back(make_stream(/*priority=*/0));
  const cudaStream_t trunk = stream();
  for (size_t i = 1; i < count; ++i) order(trunk, others[i - 1]);
  std::exception_ptr error;  // Even then each branch must end, or its stream would go on recording.
  for (size_t i = 0; i < count; ++i) {
    branch_stream = i == 0 ? trunk : others[i - 1];
    try {
      if (!error) job(i);
    } catch (...) {
      error = std::current_exception();
    }
    if (const cudaStream_t branch = std::exchange(branch_stream, nullptr); branch != trunk)
      order(branch, trunk);
  }
  if (error) std::rethrow_exception(error);
}

// The trunk waits for each branch as that ends.
void await_earlier_branches() {
  if (branch_stream != nullptr && branch_stream != main_stream()) order(main_stream(), branch_stream);
}

}  // namespace ft::detail::gpu
