// The grouped product for any GPU: on the tensor cores in 16 bits, and without them in f32.
#include "flashtape/core/each.cuh"
#include "flashtape/ops/matmul/grouped.cuh"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace gpu::grouped {
namespace {

// The part of a factor that one square needs: kSide lines, each of which the sum goes along. In memory the
// lines are rows, or if kAcross, columns.
template <class T, bool kAcross>
struct Lines {
  const T* first;
  int64_t stride;
  int count;

  __device__ const T* from(int line, int k) const {
    return first + (kAcross ? k * stride + line : line * stride + k);
  }
};

template <class T, Grouped kKind>
__device__ auto lines_of_a(const Problem<kKind>& p, const Square& s) {
  using Result = Lines<T, Problem<kKind>::kOfWeight>;
  return Result{Result{static_cast<const T*>(p.a), p.a_columns, 0}.from(s.row, s.first), p.a_columns, s.rows};
}

template <class T, Grouped kKind>
__device__ auto lines_of_b(const Problem<kKind>& p, const Square& s) {
  using Result = Lines<T, kKind != Grouped::forward>;
  const T* matrix = static_cast<const T*>(p.b) + (p.kOfWeight ? 0 : int64_t{s.group} * p.n * p.a_columns);
  const int stride = kKind == Grouped::forward ? p.a_columns : p.n;
  return Result{Result{matrix, stride, 0}.from(s.column, s.first), stride, s.columns};
}

constexpr int kStep = 64;

template <class T, bool kAcross>
struct StagedLines {
  ampere::Tile<T, kAcross ? kStep : kSide, kAcross ? kSide : kStep> tile;

  __device__ void load(const Lines<T, kAcross>& lines, int k, int depth) {
    tile.template load<128>(lines.from(0, k), lines.stride, kAcross ? depth - k : lines.count,
                            kAcross ? lines.count : depth - k);
  }
  // 64 lines, as the rows of a matrix.
  __device__ auto rows(int first) const {
    if constexpr (kAcross)
      return tile.view(0, first).t();
    else
      return tile.view(first);
  }
};

template <class T, Grouped kKind>
struct Stages {
  StagedLines<T, kKind == Grouped::weight_gradient> a[2];
  StagedLines<T, kKind != Grouped::forward> b[2];
};

// Each of four warps has a quarter of the square.
template <class T, Grouped kKind>
__global__ void __launch_bounds__(128) tensor_core_kernel(const Problem<kKind> p) {
  auto& stages = shared_memory<Stages<T, kKind>>();
  const Square s = p.find_square();
  if (s.rows == 0) return;
  const auto load = [&, a = lines_of_a<T>(p, s), b = lines_of_b<T>(p, s)](int k) {
    if (k < s.depth) stages.a[k / kStep % 2].load(a, k, s.depth), stages.b[k / kStep % 2].load(b, k, s.depth);
  };
  const int i = threadIdx.x / 64 * 64, j = threadIdx.x / 32 % 2 * 64;
  Accumulator<64, 64> sums{};
  load(0);
  for (int k = 0; k < s.depth; k += kStep) {
    ampere::await_copies();
    load(k + kStep);
    ampere::multiply<T, kStep>(sums, stages.a[k / kStep % 2].rows(i), stages.b[k / kStep % 2].rows(j).t());
  }
  p.template write<T>(sums, s, i, j);
}

constexpr int kPlainStep = 16;
using PlainStage = float[kPlainStep][kSide + 4];

// Starts the copies of one step. What lies outside becomes zeros.
template <bool kAcross>
__device__ void stage(PlainStage& to, const Lines<float, kAcross>& lines, int first, int depth) {
  constexpr int kLinesApart = kAcross ? 0 : 256 / kPlainStep, kDepthApart = kAcross ? 256 / kSide : 0;
  const int line = kAcross ? threadIdx.x % kSide : threadIdx.x / kPlainStep,
            k = kAcross ? threadIdx.x / kSide : threadIdx.x % kPlainStep;
  const float* from = lines.from(line, first + k);
  unrolled<kPlainStep * kSide / 256>([&](int turn) {
    const bool is_inside = line + turn * kLinesApart < lines.count && first + k + turn * kDepthApart < depth;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                     shared_address(&to[k + turn * kDepthApart][line + turn * kLinesApart])),
                 "l"(from), "r"(is_inside ? 4 : 0));
    from += (kLinesApart + kDepthApart) * lines.stride;
  });
}

// A thread has 8 x 8 results: two runs of 4 each way, half of the square apart.
template <Grouped kKind>
__global__ void __launch_bounds__(256, 2) plain_kernel(const Problem<kKind> p) {
  __shared__ __align__(16) PlainStage as[2], bs[2];
  const Square s = p.find_square();
  if (s.rows == 0) return;
  const auto row = [](int e) { return int(threadIdx.x) / 16 * 4 + e / 4 * 64 + e % 4; };
  const auto column = [](int e) { return int(threadIdx.x) % 16 * 4 + e / 4 * 64 + e % 4; };
  float sums[8][8] = {};
  const auto fetch = [&, a = lines_of_a<float>(p, s), b = lines_of_b<float>(p, s)](int first) {
    const int turn = first / kPlainStep % 2;
    if (first < s.depth) stage(as[turn], a, first, s.depth), stage(bs[turn], b, first, s.depth);
  };
  fetch(0);
  for (int first = 0; first < s.depth; first += kPlainStep) {
    ampere::await_copies();
    fetch(first + kPlainStep);
    const PlainStage &a = as[first / kPlainStep % 2], &b = bs[first / kPlainStep % 2];
#pragma unroll
    for (int k = 0; k < kPlainStep; ++k) {
      const Pack<float, 4> x[2]{load<4>(&a[k][row(0)]), load<4>(&a[k][row(4)])};
      const Pack<float, 4> y[2]{load<4>(&b[k][column(0)]), load<4>(&b[k][column(4)])};
      unrolled<64>([&](int e) { sums[e / 8][e % 8] += x[e / 32].at[e / 8 % 4] * y[e / 4 % 2].at[e % 4]; });
    }
  }
  unrolled<64>([&](int e) {
    if (row(e / 8) >= s.rows || column(e % 8) >= s.columns) return;
    float& out = static_cast<float*>(p.c)[p.offset(s, row(e / 8), column(e % 8))];
    out = sums[e / 8][e % 8] + (p.kOfWeight && p.accumulate ? out : 0);
  });
}

}  // namespace
}  // namespace gpu::grouped

void GroupedProduct::cuda() const {
  using namespace gpu::grouped;
  if (size_of(a.dtype()) == 2 && a.numel() > 0 && b.numel() > 0 && gpu::target().capability == 90)
    return hopper();
  dispatch_problem(*this, [&]<class T, Grouped kKind>(const Problem<kKind>& p) {
    if constexpr (sizeof(T) == 2) {
      gpu::launch(tensor_core_kernel<T, kKind>, {p.blocks(), 128, sizeof(Stages<T, kKind>)}, p);
    } else {
      gpu::launch(plain_kernel<kKind>, {p.blocks(), 256}, p);
    }
  });
}

template void Each<FindStarts>::cuda() const;

}  // namespace ft::detail
