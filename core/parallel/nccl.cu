// NCCL is loaded on first use, so a build needs neither its library nor its header; the few declarations here
// have been the same since version 2.10. Transfers run beside the kernels, on one stream for all groups, so
// that every rank runs them in the same order.
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "flashtape/core/gpu.cuh"
#include "flashtape/core/parallel/transport.h"
#include "flashtape/core/parallel/watchdog.h"

namespace ft::detail::nccl {
namespace {

struct UniqueId {
  char bytes[128];
};
using Communicator = void*;
using Event = std::shared_ptr<void>;
constexpr int kBytes = 1, kHalf = 6, kFloat = 7, kBFloat = 9, kSum = 0;

const SharedLibrary& library() {
  static const auto& nccl = *new SharedLibrary{"libnccl.so.2"};  // A thread uses it during exit().
  require(nccl.error().empty(), "several ranks on GPUs need NCCL 2.10 or later, which does not load (",
          nccl.error(), "); install it, or put its folder in LD_LIBRARY_PATH");
  return nccl;
}

// The arguments must have exactly the types that NCCL declares.
template <class... Args>
int status_of(const char* name, Args... args) {
  return library().function<int(Args...)>(name)(args...);
}

const char* error_text(int status) {
  return library().function<const char*(int)>("ncclGetErrorString")(status);
}

template <class... Args>
void call(const char* name, Args... args) {
  if (const int status = status_of(name, args...); status != 0)
    fail("NCCL: ", name, ": ", error_text(status),
         ". Each rank needs a GPU of its own; NCCL_DEBUG=WARN says more");
}

// A transfer only queues a kernel, so NCCL reports a broken link later, and only to a caller who asks. A
// thread of this class asks, until the GPU has finished each transfer.
class Connections {
 public:
  // It is never destroyed, because its thread runs until the process ends.
  static Connections& get() {
    static auto* const connections = new Connections;
    return *connections;
  }

  cudaStream_t stream() const { return stream_; }

  Communicator communicator_of(const Group& group, const Members& members) {
    if (const auto found = communicators_.find(members); found != communicators_.end()) return found->second;
    const Tensor id = Tensor::zeros({sizeof(UniqueId) / 4}, DType::i32);
    if (group.rank() == 0) call("ncclGetUniqueId", id.mutable_raw());
    group.broadcast(id, 0).wait();
    Communicator made = nullptr;
    call("ncclCommInitRank", &made, group.size(), *static_cast<const UniqueId*>(id.raw()), group.rank());
    const std::lock_guard lock(mutex_);
    return communicators_[members] = made;
  }

  struct Queued {
    Communicator communicator;
    Event done;
    std::string description;
    std::shared_ptr<TimedWait> timed;
  };

  void watch(Queued transfer) {
    const std::lock_guard lock(mutex_);
    queued_.push_back(std::move(transfer));
  }

 private:
  Connections() {
    gpu::stream();  // chooses the GPU
    int least = 0, greatest = 0, device = 0;
    gpu::check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
    gpu::check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, greatest), "creating a stream");
    gpu::check(cudaGetDevice(&device), "asking for the GPU");
    std::thread(&Connections::poll, this, device).detach();
    before_ending_job([] { get().abort(); });
    // CUDA and NCCL shut down during exit(), after this has made the thread stop calling them.
    std::atexit([] {
      get().mutex_.lock();
      get().queued_.clear();
    });
  }

  void poll(int device) {
    cudaSetDevice(device);
    std::string failure;
    while (failure.empty()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      failure = oldest_failure();
    }
    end_job(failure);
  }

  // Forgets the transfers that are done. Returns what is wrong with the next one, or "".
  std::string oldest_failure() {
    const std::lock_guard lock(mutex_);
    for (; !queued_.empty(); queued_.pop_front()) {
      const Queued& oldest = queued_.front();
      int error = 0;
      status_of("ncclCommGetAsyncError", oldest.communicator, &error);
      if (error != 0)
        return join("NCCL failed during ", oldest.description, ": ", error_text(error),
                    ". NCCL_DEBUG=WARN says more");
      if (cudaEventQuery(cudaEvent_t(oldest.done.get())) == cudaErrorNotReady) break;
    }
    return "";
  }

  // Makes NCCL's kernels give up, and closes its connections, which tells the other ranks.
  void abort() {
    mutex_.lock();  // for good, so that nothing asks about a communicator that is gone
    for (const auto& [members, communicator] : communicators_) status_of("ncclCommAbort", communicator);
  }

  cudaStream_t stream_ = nullptr;
  std::mutex mutex_;
  std::map<Members, Communicator> communicators_;
  std::deque<Queued> queued_;
};

void queue(const Collective& c, int rank, Communicator comm, cudaStream_t stream) {
  void* x = c.kind == Collective::exchange ? const_cast<void*>(c.x.raw()) : c.x.mutable_raw();
  const auto count = size_t(c.x.numel());
  const int real = c.x.dtype() == DType::bf16 ? kBFloat : c.x.dtype() == DType::f16 ? kHalf : kFloat;
  switch (c.kind) {
    case Collective::all_reduce: return call("ncclAllReduce", x, x, count, real, kSum, comm, stream);
    case Collective::reduce: return call("ncclReduce", x, x, count, real, kSum, c.root, comm, stream);
    case Collective::broadcast: return call("ncclBroadcast", x, x, c.x.bytes(), kBytes, c.root, comm, stream);
    case Collective::all_gather: {
      const Tensor own = c.x.select(0, rank);
      return call("ncclAllGather", own.raw(), x, own.bytes(), kBytes, comm, stream);
    }
    case Collective::reduce_scatter: {
      const Tensor own = c.x.select(0, rank);
      return call("ncclReduceScatter", x, own.mutable_raw(), size_t(own.numel()), real, kSum, comm, stream);
    }
    case Collective::exchange:
      call("ncclGroupStart");
      call("ncclSend", x, c.x.bytes(), kBytes, c.root, comm, stream);
      call("ncclRecv", c.received.mutable_raw(), c.received.bytes(), kBytes, c.from, comm, stream);
      call("ncclGroupEnd");
  }
}

// Holds a transfer's tensors. Before it lets them go, it makes later kernels wait for the transfer, whether
// or not anyone has called wait(). So no kernel can reuse their memory too early.
class InFlight {
 public:
  InFlight(const Collective& c, Event done) : collective_(c), done_(std::move(done)) {}
  InFlight(const InFlight&) = delete;
  InFlight& operator=(const InFlight&) = delete;
  ~InFlight() { join_streams(); }

  cudaError_t join_streams() {
    const Event done = std::exchange(done_, nullptr);
    return done ? cudaStreamWaitEvent(gpu::stream(), cudaEvent_t(done.get())) : cudaSuccess;
  }

 private:
  Collective collective_;
  Event done_;
};

}  // namespace

Transfer start(const Collective& c, const Group& group, const Members& members) {
  const std::string description = describe_transfer(c.kind, members) + " on the GPU";
  const auto timed = std::make_shared<TimedWait>(description);  // NCCL blocks while it connects the ranks.
  Connections& connections = Connections::get();
  const Communicator communicator = connections.communicator_of(group, members);
  const cudaStream_t stream = connections.stream();

  const Event event = gpu::mark_time();
  gpu::check(cudaStreamWaitEvent(stream, cudaEvent_t(event.get())), "joining streams");
  queue(c, group.rank(), communicator, stream);
  gpu::check(cudaEventRecord(cudaEvent_t(event.get()), stream), "recording an event");  // now for the end
  connections.watch({communicator, event, description, timed});
  return Transfer([transfer = std::make_shared<InFlight>(c, event)](bool block) {
    if (block) gpu::check(transfer->join_streams(), "joining streams");
  });
}

}  // namespace ft::detail::nccl
