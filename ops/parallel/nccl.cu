// NCCL is loaded on first use, so a build needs neither its library nor its header; the few declarations here
// have been the same since version 2.7. Transfers run on a stream of their own, beside the kernels.
#include <dlfcn.h>

#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/parallel/transport.h"

namespace ft::detail::nccl {
namespace {

struct UniqueId {
  char bytes[128];
};
using Communicator = void*;
constexpr int kBytes = 1, kFloat = 7, kSum = 0;

void* function(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  require(library != nullptr,
          "several ranks on GPUs need NCCL, and libnccl.so.2 cannot be loaded; install it, or put its folder "
          "in LD_LIBRARY_PATH");
  void* found = dlsym(library, name);
  require(found != nullptr, "NCCL has no ", name, "; it needs to be version 2.7 or later");
  return found;
}

// The arguments must have exactly the types that NCCL declares.
template <class... Args>
void call(const char* name, Args... args) {
  const int status = reinterpret_cast<int (*)(Args...)>(function(name))(args...);
  if (status == 0) return;
  fail("NCCL: ", name, ": ", reinterpret_cast<const char* (*)(int)>(function("ncclGetErrorString"))(status),
       ". Each rank needs a GPU of its own; NCCL_DEBUG=WARN says more");
}

struct Connection {
  explicit Connection(const Group& group) {
    gpu::stream();
    const Tensor id = Tensor::zeros({sizeof(UniqueId) / 4}, DType::i32);
    if (group.rank() == 0) call("ncclGetUniqueId", id.mutable_raw());
    group.broadcast(id, 0).wait();
    call("ncclCommInitRank", &communicator, group.size(), *static_cast<const UniqueId*>(id.raw()),
         group.rank());
    int least = 0, greatest = 0;
    gpu::check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
    gpu::check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "creating a stream");
  }

  Communicator communicator = nullptr;
  cudaStream_t stream = nullptr;
};

void wait_for(cudaStream_t waiting, const std::shared_ptr<void>& event) {
  gpu::check(cudaStreamWaitEvent(waiting, cudaEvent_t(event.get())), "joining streams");
}

}  // namespace

Transfer start(const Collective& c, const Group& group) {
  static const Connection connection(group);
  const Communicator comm = connection.communicator;
  const cudaStream_t stream = connection.stream;
  wait_for(stream, gpu::mark_time());
  void* x = c.kind == Collective::exchange ? const_cast<void*>(c.x.raw()) : c.x.mutable_raw();
  const auto count = size_t(c.x.numel());
  switch (c.kind) {
    case Collective::all_reduce: call("ncclAllReduce", x, x, count, kFloat, kSum, comm, stream); break;
    case Collective::reduce: call("ncclReduce", x, x, count, kFloat, kSum, c.root, comm, stream); break;
    case Collective::broadcast: call("ncclBroadcast", x, x, c.x.bytes(), kBytes, c.root, comm, stream); break;
    case Collective::exchange:
      call("ncclGroupStart");
      call("ncclSend", x, c.x.bytes(), kBytes, c.root, comm, stream);
      call("ncclRecv", c.received.mutable_raw(), c.received.bytes(), kBytes, c.from, comm, stream);
      call("ncclGroupEnd");
  }
  const std::shared_ptr<void> done = gpu::mark_time();
  gpu::check(cudaEventRecord(cudaEvent_t(done.get()), stream),
             "recording an event");  // moves it to this stream
  return Transfer([done, held = c](bool block) {
    if (block) wait_for(gpu::stream(), done);
  });
}

}  // namespace ft::detail::nccl
