// The grouped product on Hopper. Two warpgroups each multiply 64 rows of the square, and one more thread
// starts the copies. Two blocks share a multiprocessor, so one multiplies while the other starts or stores.
#include "flashtape/ops/matmul/grouped.cuh"
#include "flashtape/ops/tensor_cores/wgmma.cuh"

namespace ft::detail {
namespace gpu::grouped {
namespace {

constexpr int kDepth = 64, kStages = 3, kConsumerWarps = 8;

// kSide lines, each of which the sum goes along. In memory they are rows, or if kAcross, columns.
template <bool kAcross>
struct LinesTile {
  std::conditional_t<kAcross, hopper::Tile<kDepth, 2 * kSide>, hopper::Tile<kSide, 2 * kDepth>> tile;

  static CUtensorMap map(const Tensor& x) {
    const int64_t rows = x.dim(-2), columns = x.dim(-1);
    return hopper::tensor_map(x.raw(), {columns, rows, x.rank() == 3 ? x.dim(0) : 1, 1},
                              {columns, rows * columns, 0}, kAcross ? kDepth : kSide);
  }
  __device__ void load(const CUtensorMap& from, int group, int line, int k, hopper::Barrier& ready) {
    tile.load(from, {0, group, kAcross ? k : line}, ready, kAcross ? line : k);
  }
  __device__ auto lines(int first) const {
    if constexpr (kAcross)
      return tile.columns(first);
    else
      return tile.rows(first);
  }
};

template <Grouped kKind>
struct Ring {
  using A = LinesTile<kKind == Grouped::weight_gradient>;
  using B = LinesTile<kKind != Grouped::forward>;
  A a[kStages];
  B b[kStages];
  hopper::Pipeline<kStages> pipeline;
};

template <class T, Grouped kKind>
__global__ void __launch_bounds__(32 * kConsumerWarps + 32, 2)
    hopper_kernel(const Problem<kKind> p, const __grid_constant__ CUtensorMap a,
                  const __grid_constant__ CUtensorMap b) {
  auto& ring = shared_memory<Ring<kKind>>();
  const Square s = p.find_square();
  if (s.rows == 0) return;
  if (threadIdx.x == 0) ring.pipeline.init(1, kConsumerWarps), hopper::publish_shared_stores();
  __syncthreads();
  const int warp = hopper::warp_index(), steps = __shfl_sync(~0U, ceil_div(s.depth, kDepth), 0);
  if (warp == kConsumerWarps) {
    for (int step = 0; lane() == 0 && step < steps; ++step) {
      hopper::Barrier& ready = ring.pipeline.acquire(step).expecting(sizeof(ring.a[0]) + sizeof(ring.b[0]));
      const int stage = ring.pipeline.stage(step), k = s.first + step * kDepth;
      ring.a[stage].load(a, 0, s.row, k, ready),
          ring.b[stage].load(b, p.kOfWeight ? 0 : s.group, s.column, k, ready);
    }
    return;
  }

  const int half = warp / 4;
  Accumulator<16, kSide> sums{};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = ring.pipeline.stage(step);
    ring.pipeline.wait(step);
    // The last step of a weight's gradient also holds the next group's rows, which must not count, even if
    // they are infinite.
    if (const int own = s.depth - step * kDepth; p.kOfWeight && own < kDepth) {
      for (int chunk = 8 * own + threadIdx.x % 128; chunk < 8 * kDepth; chunk += 128) {
        ring.a[stage].tile.chunk(chunk / 8, 8 * half + chunk % 8) = {};
        ring.b[stage].tile.chunk(chunk / 8, 8 * half + chunk % 8) = {};
      }
      hopper::publish_shared_stores();
      asm volatile("bar.sync 1, %0;" ::"n"(32 * kConsumerWarps) : "memory");
    }
    hopper::start_product<T, 2 * kDepth, true>(sums, ring.a[stage].lines(64 * half), ring.b[stage].lines(0));
    hopper::await_products<0>(sums);
    ring.pipeline.release(step);
  }
  p.template write<T>(sums, s, 16 * warp, 0);
}

}  // namespace
}  // namespace gpu::grouped

void GroupedProduct::hopper() const {
  using namespace gpu::grouped;
  dispatch_problem(*this, [&]<class T, Grouped kKind>(const Problem<kKind>& p) {
    if constexpr (sizeof(T) == 2) {
      gpu::launch(hopper_kernel<T, kKind>, {p.blocks(), 32 * kConsumerWarps + 32, sizeof(Ring<kKind>)}, p,
                  Ring<kKind>::A::map(a), Ring<kKind>::B::map(b));
    }
  });
}

}  // namespace ft::detail
