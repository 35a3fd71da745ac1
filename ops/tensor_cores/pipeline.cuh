// Hopper's vocabulary for time: who runs when. One producer thread feeds shared memory through the copy
// engine, and consumer warpgroups of 128 threads do the arithmetic.
#pragma once

#include "flashtape/ops/tensor_cores/fragment.cuh"

namespace ft::detail::gpu::hopper {

// The same in every lane, in a way that the compiler can see.
__device__ inline int warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

// Waits for every thread of the cluster. After this, a block can use the barriers that another has set up.
__device__ inline void await_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive;\nbarrier.cluster.wait;" ::
                   : "memory");
}

// A block is one producer warpgroup and then the consumers, to whom it gives most of its registers.
// Calls producer(warp) or consumer(index, warp), with the warp's number in its group.
template <int kConsumers, int kProducerRegisters, class Producer, class Consumer>
__device__ void split_roles(Producer producer, Consumer consumer) {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (const int warp = warp_index(); warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    producer(warp);
  } else {
    asm volatile(
        "setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((512 - kProducerRegisters) / kConsumers / 8 * 8));
    consumer(warp / 4 - 1, warp % 4);
  }
}

// Completes a phase when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }
  // On the same barrier of another block of the cluster, or of this one.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  __device__ Barrier& expecting(int bytes) {  // arrives, too
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
    return *this;
  }
  __device__ void wait(int phase) {
    asm volatile(
        "{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra "
        "again;\n}" ::"r"(address()),
        "r"(phase)
        : "memory");
  }
  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// The barriers of a ring of buffers. Writers and readers each count their own way round it, from 0.
// One lane releases a buffer for its warp if only the tensor cores read it. With kByLane, for buffers that
// lanes read themselves, each does: racecheck does not follow the order through another lane.
template <int kStages, bool kByLane = false>
class Pipeline {
 public:
  __device__ void init(int writers, int reading_warps) {
    unrolled<kStages>(
        [&](int i) { full_[i].init(writers), empty_[i].init(reading_warps * (kByLane ? 32 : 1)); });
  }

  __device__ static int stage(unsigned count) { return count % kStages; }

  // Waits until the buffer is free, and returns the barrier to arrive on once it is filled.
  __device__ Barrier& acquire(unsigned count) {
    empty_[stage(count)].wait(count / kStages % 2 ^ 1);
    return full_[stage(count)];
  }
  __device__ void wait(unsigned count) { full_[stage(count)].wait(count / kStages % 2); }
  __device__ void release(unsigned count) {
    kByLane ? empty_[stage(count)].arrive() : empty_[stage(count)].arrive_as_warp();
  }
  // For a buffer that both blocks of a cluster write to.
  __device__ void release_in_pair(unsigned count) {
    if (lane() < 2) empty_[stage(count)].arrive_in_block(lane());
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// Blocks are persistent: each producer takes the next tile of the schedule, and hands its consumers a Work.
template <class Work, int kDepth = 2>
class WorkQueue {
 public:
  __device__ void init(int consumer_warps) { pipeline_.init(1, consumer_warps); }

  // Calls feed(work) for each of this block's tiles. describe(index, work) returns false to skip one.
  // Every block draws once past the end, so the counter wraps to 0 for the next launch.
  template <class Describe, class Feed>
  __device__ void produce(unsigned* counter, unsigned size, Describe describe, Feed feed) {
    for (unsigned count = 0;; ++count) {
      Barrier& ready = pipeline_.acquire(count);
      Slot& slot = slots_[pipeline_.stage(count)];
      for (bool found = false; !found;) {
        const unsigned index = atomicInc(counter, size + gridDim.x - 1);
        slot.last = index >= size;
        found = slot.last || describe(index, slot.work);
      }
      ready.arrive();
      if (slot.last) return;
      feed(slot.work);
    }
  }

  template <class Use>
  __device__ void consume(Use use) {
    for (unsigned count = 0;; pipeline_.release(count++)) {
      pipeline_.wait(count);
      const Slot& slot = slots_[pipeline_.stage(count)];
      if (slot.last) return;
      use(slot.work);
    }
  }

 private:
  struct Slot {
    Work work;
    bool last;
  };

  Pipeline<kDepth, true> pipeline_;
  Slot slots_[kDepth];
};

// Lets the consumers start their products in rotation, so that one's softmax runs under another's products.
template <int kConsumers>
class Turns {
 public:
  __device__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }
  __device__ void await() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer_) : "memory"); }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(consumer_ + 1 == kConsumers ? 1 : consumer_ + 2) : "memory");
  }

 private:
  int consumer_;
};

}  // namespace ft::detail::gpu::hopper
