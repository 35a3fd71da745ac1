// A block computes 8 columns of c, and its warps divide the sum among them. A kernel this small spends its
// time waiting for memory, so each lane starts all of its loads before it uses one, and nothing goes through
// shared memory but the warps' sums.
#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;

constexpr int kBlockColumns = 8, kMostWarps = 16;
constexpr int kStepDepth = 32;   // A step of a warp adds this many terms to each sum.
constexpr int kStepsAtOnce = 4;  // The loads of these steps are in flight together.

template <class T>
struct FewRows {
  const T *a, *b, *bias, *residual;  // b is stored as [n, k].
  T* c;
  int m, n, k;
  float scale;
};

// The rows of a and the column of b that a lane reads. Past the last one it reads the last again, for sums
// that nobody stores.
template <class T, int M>
struct LaneOperands {
  __device__ LaneOperands(const FewRows<T>& p, int first_column)
      : weights(p.b + int64_t{min(first_column + lane_row(), p.n - 1)} * p.k) {
    unrolled<M / 8>([&](int r) { rows[r] = p.a + int64_t{min(8 * r + lane_row(), p.m - 1)} * p.k; });
  }

  // The order of a sum's terms is free. So a lane takes 8 neighbouring elements of both operands, and passes
  // them as if they were the ones that two mma instructions expect of it.
  __device__ Accumulator<M, kBlockColumns> sums_of_warp(int k) const {
    Accumulator<M, kBlockColumns> sums{};
    const int stride = blockDim.x / 32 * kStepDepth;
#pragma unroll 1
    for (int first = threadIdx.x / 32 * kStepDepth; first < k; first += kStepsAtOnce * stride) {
      uint4 w[kStepsAtOnce] = {}, x[kStepsAtOnce][M / 8] = {};
      unrolled<kStepsAtOnce>([&](int step) {
        const int at = first + step * stride + lane() % 4 * 8;
        if (at >= k) return;
        w[step] = *reinterpret_cast<const uint4*>(weights + at);
        unrolled<M / 8>([&](int r) { x[step][r] = *reinterpret_cast<const uint4*>(rows[r] + at); });
      });
      unrolled<kStepsAtOnce>([&](int step) {
        unrolled<M / 16>([&](int i) {
          const uint4 &upper = x[step][2 * i], &lower = x[step][2 * i + 1];
          ampere::mma<T>(sums.block[i][0], {upper.x, lower.x, upper.y, lower.y}, w[step].x, w[step].y);
          ampere::mma<T>(sums.block[i][0], {upper.z, lower.z, upper.w, lower.w}, w[step].z, w[step].w);
        });
      });
    }
    return sums;
  }

  const T *weights, *rows[M / 8];
};

// For up to M rows. The block has a thread for each of its elements of c, at least.
template <class T, int M>
__global__ void __launch_bounds__(32 * kMostWarps, 1) few_rows_kernel(const FewRows<T> p) {
  const int first_column = blockIdx.x * kBlockColumns;
  const LaneOperands<T, M> operands(p, first_column);
  const int row = threadIdx.x / kBlockColumns, column = first_column + threadIdx.x % kBlockColumns;
  const bool has_element = row < p.m && column < p.n;
  const int64_t element = int64_t{row} * p.n + column;
  prefetch(p.b + int64_t{first_column} * p.k, min(kBlockColumns, p.n - first_column) * p.k);
  await_earlier_kernels();

  const T bias = has_element && p.bias != nullptr ? p.bias[column] : T{};
  const T residual = has_element && p.residual != nullptr ? p.residual[element] : T{};
  __shared__ float of_warp[kMostWarps][M * kBlockColumns];
  operands.sums_of_warp(p.k).each([&](float& sum, int r, int c) {
    of_warp[threadIdx.x / 32][(8 * r + lane_row()) * kBlockColumns + c + lane_column()] = sum;
  });
  __syncthreads();
  if (!has_element) return;
  float sum = 0;
  unrolled<kMostWarps>([&](int warp) { sum += 32 * warp < blockDim.x ? of_warp[warp][threadIdx.x] : 0; });
  p.c[element] = narrow<T>(sum * p.scale + widen(residual) + widen(bias));
}

template <class T>
void launch_few_rows(const FewRowsProduct& p) {
  const auto data = [](const Tensor& x) { return x.defined() ? x.data<T>() : nullptr; };
  const int m = int(p.a.dim(0)), n = int(p.b.dim(1)), k = int(p.a.dim(1));
  const int warps =
      std::clamp(ceil_div(k, kStepsAtOnce * kStepDepth), ceil_div(m * kBlockColumns, 32), kMostWarps);
  launch_early(
      m <= 16 ? few_rows_kernel<T, 16> : few_rows_kernel<T, 32>, {ceil_div(n, kBlockColumns), 32 * warps},
      {data(p.a), data(p.b), data(p.bias), data(p.residual), p.c.mutable_data<T>(), m, n, k, p.scale});
}

}  // namespace

void FewRowsProduct::cuda() const {
  b.dtype() == DType::bf16 ? launch_few_rows<BFloat16>(*this) : launch_few_rows<Float16>(*this);
}

}  // namespace ft::detail
