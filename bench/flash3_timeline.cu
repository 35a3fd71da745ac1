// Records when the producer and the two consumers of one block of flash3's forward kernel do what, and prints
// that as CSV. docs/pictures/draw.py draws it.
//
// The kernel has no code for this. We compile it once more here, with pipelines and turns that read the
// clock, and the linker then prefers this copy to the library's.
#include <cstdio>

#include "flashtape/core/random.h"
#include "flashtape/ops/attention/attention.h"
#include "flashtape/ops/attention/flash3/formats.cuh"
#include "flashtape/ops/attention/flash3/staged_bias.cuh"
#include "flashtape/ops/attention/flash3/tensor_map.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"

namespace timeline {

using namespace ft::detail;

enum Event { load_k, load_v, wait, start_products, have_scores, have_output, ignored };
constexpr const char* kEventNames[]{"load_k",         "load_v",      "wait",
                                    "start_products", "have_scores", "have_output"};
constexpr const char* kWarpgroupNames[]{"producer", "consumer0", "consumer1"};
constexpr unsigned kFirstStep = 8, kSteps = 8;  // We leave out the first steps, in which the pipeline fills.

__device__ unsigned clocks[3][ignored][kSteps];

// The store is predicated, since a branch between two wgmma instructions would make them wait for each other.
template <Event kEvent>
__device__ void stamp(unsigned step) {
  if constexpr (kEvent != ignored) {
    const unsigned index = step - kFirstStep;
    const int is_recorded = blockIdx.x == 0 && threadIdx.x % 128 == 0 && index < kSteps;
    asm volatile(
        "{\n.reg .pred on;\n.reg .u32 now;\nsetp.ne.s32 on, %1, 0;\nmov.u32 now, %%clock;\n@on st.u32 [%0], "
        "now;\n}" ::"l"(&clocks[threadIdx.x / 128][kEvent][index % kSteps]),
        "r"(is_recorded));
  }
}

// The kernel declares three pipelines, for Q, K and V in that order.
template <int kNumber>
struct Timed {
  static constexpr bool kIsK = kNumber == 1, kIsV = kNumber == 2;

  template <int kStages, bool kByLane = false>
  struct Pipeline : gpu::hopper::Pipeline<kStages, kByLane> {
    using Plain = gpu::hopper::Pipeline<kStages, kByLane>;

    __device__ gpu::hopper::Barrier& acquire(unsigned step) {
      gpu::hopper::Barrier& barrier = Plain::acquire(step);
      stamp<kIsK ? load_k : kIsV ? load_v : ignored>(step);
      return barrier;
    }
    __device__ void wait(unsigned step) {
      stamp<kIsK ? Event::wait : ignored>(step);
      Plain::wait(step);
    }
    __device__ void release(unsigned step) {
      stamp<kIsK ? have_scores : kIsV ? have_output : ignored>(step);
      Plain::release(step);
    }
  };
};

template <int kConsumers>
struct TimedTurns : gpu::hopper::Turns<kConsumers> {
  __device__ explicit TimedTurns(int consumer) : gpu::hopper::Turns<kConsumers>(consumer) {}

  __device__ void await() {
    gpu::hopper::Turns<kConsumers>::await();
    stamp<start_products>(step++);
  }

  unsigned step = 0;
};

template <class F>
void only_bf16_128(const Problem&, F f) {
  f.template operator()<ft::BFloat16, 128, gpu::Extra::none>();
}

constexpr int kFirstNumber = __COUNTER__ + 1;

}  // namespace timeline

#define Pipeline timeline::Timed<__COUNTER__ - timeline::kFirstNumber>::Pipeline
#define Turns timeline::TimedTurns
#define dispatch_flash3 timeline::only_bf16_128
#include "flashtape/ops/attention/flash3/forward.cu"

int main() {
  using namespace timeline;
  const auto draw = [] {
    return ft::random::normal({4, 3072, 16, 128}, 1, ft::DType::bf16, ft::Device::cuda);
  };
  const ft::Tensor q = draw(), k = draw(), v = draw();
  for (int call = 0; call < 10; ++call) ft::attention(q, k, v, {.backend = ft::Backend::flash3});
  ft::synchronize(ft::Device::cuda);

  unsigned read[3][ignored][kSteps];
  ft::require(cudaMemcpyFromSymbol(read, clocks, sizeof(read)) == cudaSuccess, "cannot read the clocks");
  const unsigned start = read[1][start_products][0];
  std::puts("warpgroup,step,event,cycle");
  for (int group = 0; group < 3; ++group) {
    for (unsigned step = 0; step < kSteps; ++step) {
      for (int event = 0; event < ignored; ++event) {
        if ((group == 0) != (event <= load_v)) continue;
        std::printf("%s,%u,%s,%d\n", kWarpgroupNames[group], kFirstStep + step, kEventNames[event],
                    static_cast<int>(read[group][event][step] - start));
      }
    }
  }
}
