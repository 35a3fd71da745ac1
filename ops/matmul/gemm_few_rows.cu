// A block computes 8 columns of c, and its warps divide the sum among them. A kernel this small spends its
// time waiting for memory, so each lane starts all of its loads before it uses one, and nothing goes through
// shared memory but the warps' sums.
//
// The columns are two runs of 4, which lie so far apart that the block has both elements of each pair that a
// gate or RoPE combines. An RMS norm multiplies a by its weight as it is loaded, and the finished sums by the
// row's factor.
#include "flashtape/core/storage.h"
#include "flashtape/ops/map/functions.h"
#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;

constexpr int kBlockColumns = 8, kRun = kBlockColumns / 2, kMostWarps = 16;
constexpr int kStepDepth = 32;   // A step of a warp adds this many terms to each sum.
constexpr int kStepsAtOnce = 4;  // The loads of these steps are in flight together.

using Eight = Pack<uint32_t, 4>;  // 16-bit elements

template <class T>
struct FewRows {
  const T *a, *b, *bias, *residual;  // b is stored as [n, k].
  T* c;
  int m, n, k;
  float scale;
  bool is_settled;  // whether b and the norm's weight can be read before earlier kernels end
  int gap;          // from the first run of a block's columns to the second
  // These are as in FewRowsProduct::Neighbours.
  const T* norm_weight;
  float epsilon;
  bool activates;
  MlpKind activation;
  const float* rotations;
  int rotation_rows, rotated_columns;

  // The block's columns come from this one of the pairs on.
  __device__ int first_pair() const { return blockIdx.x * kRun; }
  __device__ int column(int of_block) const {
    return first_pair() / gap * 2 * gap + first_pair() % gap + of_block / kRun * gap + of_block % kRun;
  }
};

// Adds the squares of 8 elements to a sum, and then multiplies them by their weights.
__device__ void apply_norm_weights(Eight& x, const Eight& weights, float& squares) {
  unrolled<4>([&](int i) {
    const float low = __uint_as_float(x.at[i] << 16), high = __uint_as_float(x.at[i] & 0xFFFF0000);
    squares += fmaf(low, low, high * high);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x.at[i]) : "r"(weights.at[i]), "r"(0));
  });
}

// The rows of a and the column of b that a lane reads. Past the last one it reads the last again, for sums
// that nobody stores.
template <class T, int M, bool kNormed>
struct LaneOperands {
  using Sums = Accumulator<round_up(M, 16), kBlockColumns>;  // With 8 rows, the lower half repeats the upper.

  __device__ explicit LaneOperands(const FewRows<T>& p)
      : weights(p.b + int64_t{min(p.column(lane_row()), p.n - 1)} * p.k), norm_weights(p.norm_weight) {
    unrolled<M / 8>([&](int r) { rows[r] = p.a + int64_t{min(8 * r + lane_row(), p.m - 1)} * p.k; });
  }

  // Calls f(step, at) with where the lane's elements are in each step of a round.
  template <class F>
  __device__ static void for_each_step(int first, int k, F f) {
    unrolled<kStepsAtOnce>([&](int step) {
      if (const int at = first + (step * blockDim.x + threadIdx.x) / 32 * kStepDepth + lane() % 4 * 8; at < k)
        f(step, at);
    });
  }
  __device__ static Eight eight_at(const T* from) { return *reinterpret_cast<const Eight*>(from); }

  __device__ void load_weights(int first, int k) {
    unrolled<kStepsAtOnce>([&](int step) { w[step] = of_norm[step] = {}; });
    for_each_step(first, k, [&](int step, int at) {
      w[step] = eight_at(weights + at);
      if constexpr (kNormed) of_norm[step] = eight_at(norm_weights + at);
    });
  }

  // The weights of the first round are loaded already. The order of a sum's terms is free. So a lane takes 8
  // neighbouring elements of both operands, and passes them as if they were the ones that two mma
  // instructions expect of it.
  __device__ Sums sums_of_warp(int k, float (&squares)[M / 8]) {
    Sums sums{};
#pragma unroll 1
    for (int first = 0; first < k; first += kStepsAtOnce * blockDim.x / 32 * kStepDepth) {
      if (first > 0) load_weights(first, k);
      Eight x[kStepsAtOnce][M / 8] = {};
      for_each_step(first, k, [&](int step, int at) {
        unrolled<M / 8>([&](int r) { x[step][r] = eight_at(rows[r] + at); });
      });
      unrolled<kStepsAtOnce>([&](int step) {
        if constexpr (kNormed)
          unrolled<M / 8>([&](int r) { apply_norm_weights(x[step][r], of_norm[step], squares[r]); });
        unrolled<ceil_div(M, 16)>([&](int i) {
          const uint32_t *upper = x[step][2 * i].at, *lower = x[step][M == 8 ? 0 : 2 * i + 1].at,
                         *b = w[step].at;
          ampere::mma<T>(sums.block[i][0], {upper[0], lower[0], upper[1], lower[1]}, b[0], b[1]);
          ampere::mma<T>(sums.block[i][0], {upper[2], lower[2], upper[3], lower[3]}, b[2], b[3]);
        });
      });
    }
    return sums;
  }

  const T *weights, *norm_weights, *rows[M / 8];
  Eight w[kStepsAtOnce], of_norm[kStepsAtOnce];
};

__device__ float activated(MlpKind kind, float z) {
  switch (kind) {
    case MlpKind::gelu_erf: return GeluErf<float>::value(z);
    case MlpKind::relu_squared: return ReluSquared<float>::value(z);
    case MlpKind::swiglu: return Silu<float>::value(z);
    default: return Gelu<float>::value(z);
  }
}

// For up to M rows. The block has a thread for each of its elements of c, at least.
template <class T, int M, bool kNormed>
__global__ void __launch_bounds__(32 * kMostWarps, M == 8 ? 2 : 1) few_rows_kernel(const FewRows<T> p) {
  LaneOperands<T, M, kNormed> operands(p);
  const int row = threadIdx.x / kBlockColumns, column = p.column(threadIdx.x % kBlockColumns);
  const bool has_element = row < p.m && column < p.n, is_second = threadIdx.x % kBlockColumns >= kRun;
  const int64_t element = int64_t{row} * p.n + column;
  const bool rotates = kNormed && has_element && column < p.rotated_columns;
  const int angle = rotates ? row % p.rotation_rows * 2 * p.gap + column % p.gap : 0;
  const float per_element = __frcp_rn(p.k);
  if (!p.is_settled) {
    for (const int first : {p.column(0), p.column(kRun)})
      prefetch(p.b + int64_t{first} * p.k, min(kRun, p.n - first) * p.k);
    await_earlier_kernels();
  }
  operands.load_weights(0, p.k);
  if (p.is_settled) await_earlier_kernels();

  const T bias = has_element && p.bias != nullptr ? p.bias[column] : T{};
  const T residual = has_element && p.residual != nullptr ? p.residual[element] : T{};
  const float cosine = rotates ? p.rotations[angle] : 1, sine = rotates ? p.rotations[angle + p.gap] : 0;
  __shared__ float of_warp[kMostWarps][M * kBlockColumns], squares_of_warp[kMostWarps][M];
  float squares[M / 8] = {};
  operands.sums_of_warp(p.k, squares).each([&](float& sum, int r, int c) {
    if (r < M / 8) of_warp[threadIdx.x / 32][(8 * r + lane_row()) * kBlockColumns + c + lane_column()] = sum;
  });
  if constexpr (kNormed)
    unrolled<M / 8>([&](int r) {
      squares_of_warp[threadIdx.x / 32][8 * r + lane_row()] = warp_reduce<4>(squares[r], Plus());
    });
  __syncthreads();
  const unsigned lanes = __ballot_sync(~0U, has_element);
  if (!has_element) return;
  float sum = 0, all_squares = 0;
  unrolled<kMostWarps>([&](int warp) {
    sum += 32 * warp < blockDim.x ? of_warp[warp][threadIdx.x] : 0;
    if constexpr (kNormed) all_squares += 32 * warp < blockDim.x ? squares_of_warp[warp][row] : 0;
  });
  float y = sum * (kNormed ? rsqrtf(all_squares * per_element + p.epsilon) : p.scale) + widen(residual) +
            widen(bias);
  if constexpr (kNormed) {
    const float partner = __shfl_xor_sync(lanes, y, kRun);
    if (rotates) y = y * cosine + (is_second ? partner : -partner) * sine;
    if (p.activates) y = activated(p.activation, y);
    if (p.activates && has_gates(p.activation)) {
      if (!is_second) p.c[int64_t{row} * p.gap + column] = narrow<T>(y * partner);
      return;
    }
  }
  p.c[element] = narrow<T>(y);
}

template <class T, bool kNormed>
void launch_few_rows(const FewRowsProduct& p) {
  const auto data = [](const Tensor& x) { return x.defined() ? x.data<T>() : nullptr; };
  const auto is_settled = [](const Tensor& x) {
    return FewRowsProduct::parameters_are_settled && x.storage()->role() == Role::parameter;
  };
  const int m = int(p.a.dim(0)), n = int(p.b.dim(1)), k = int(p.a.dim(1));
  const auto& [norm_weight, epsilon, activation, rotations, rotated_heads] = p.neighbours;
  const bool rotates = rotations.defined();
  const int gap = rotates ? int(rotations.dim(1)) / 2 : activation && has_gates(*activation) ? n / 2 : kRun;
  const int warps =
      std::clamp(ceil_div(k, kStepsAtOnce * kStepDepth), ceil_div(m * kBlockColumns, 32), kMostWarps);
  launch_early(m <= 8    ? few_rows_kernel<T, 8, kNormed>
               : m <= 16 ? few_rows_kernel<T, 16, kNormed>
                         : few_rows_kernel<T, 32, kNormed>,
               {ceil_div(n, kBlockColumns), 32 * warps},
               {data(p.a), data(p.b), data(p.bias), data(p.residual), p.c.mutable_data<T>(), m, n, k, p.scale,
                is_settled(p.b) && (!kNormed || is_settled(norm_weight)), gap, data(norm_weight), epsilon,
                activation.has_value(), activation.value_or(MlpKind::gelu),
                rotates ? rotations.data<float>() : nullptr, rotates ? int(rotations.dim(0)) : 1,
                rotated_heads * 2 * gap});
}

}  // namespace

void FewRowsProduct::cuda() const {
  if (neighbours.norm_weight.defined()) return launch_few_rows<BFloat16, true>(*this);
  b.dtype() == DType::bf16 ? launch_few_rows<BFloat16, false>(*this) : launch_few_rows<Float16, false>(*this);
}

}  // namespace ft::detail
