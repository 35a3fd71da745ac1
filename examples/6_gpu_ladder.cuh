// Lesson 6's plain FlashAttention-1 kernel, and the means to time and check a kernel.
#pragma once

#include <flashtape/cuda.h>
#include <flashtape/flashtape.h>

#include <chrono>
#include <functional>

constexpr int B = 4, T = 3072, H = 16, D = 128;
// A tile has a query for each of a block's 16 warps, and a key for each of a warp's 32 lanes.
constexpr int kWarps = 16, kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;
static_assert(T % kWarps == 0 && T % kLanes == 0);

// Each lane passes in one number, and all of them get the largest.
__device__ inline float warp_max(float x) {
  for (int step = 16; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// Each lane passes in one number, and all of them get the sum.
__device__ inline float warp_sum(float x) {
  for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// A block takes one head. q, k, v and o are [B, T, H, D], and m and l [B, H, T].
// o and l start at 0, and m at -infinity.
__global__ void __launch_bounds__(kWarps* kLanes)
    flash1_kernel(const float* q, const float* k, const float* v, float* o, float* m, float* l) {
  // In SRAM. The extra column puts the rows of k, which a warp reads side by side, in different banks.
  __shared__ float q_tile[kWarps][D], k_tile[kLanes][D + 1], v_tile[kLanes][D], p_tile[kWarps][kLanes];
  const int batch = blockIdx.x / H, head = blockIdx.x % H, warp = threadIdx.y, lane = threadIdx.x;
  const auto at = [=](int token, int d) { return ((batch * T + token) * H + head) * D + d; };

  for (int first_key = 0; first_key < T; first_key += kLanes) {
    __syncthreads();  // wait until every warp has finished with the previous tile
    for (int j = warp; j < kLanes; j += kWarps) {
      for (int d = lane; d < D; d += kLanes) {
        k_tile[j][d] = k[at(first_key + j, d)];
        v_tile[j][d] = v[at(first_key + j, d)];
      }
    }
    __syncthreads();  // wait until the whole tile is in SRAM

    for (int i = warp; i < T; i += kWarps) {
      const int row = blockIdx.x * T + i;
      const float m_old = m[row], l_old = l[row];  // from HBM, like q and o
      for (int d = lane; d < D; d += kLanes) q_tile[warp][d] = q[at(i, d)];
      __syncwarp();

      float score = 0;
      for (int d = 0; d < D; ++d) score += q_tile[warp][d] * k_tile[lane][d];
      score *= rsqrtf(D);  // 1 / sqrt(D)
      const float m_new = fmaxf(m_old, warp_max(score));
      const float p = expf(score - m_new);
      const float kept = l_old * expf(m_old - m_new);  // l times shrink
      const float l_new = kept + warp_sum(p);
      p_tile[warp][lane] = p;
      __syncwarp();  // wait until every lane has written its p

      for (int d = lane; d < D; d += kLanes) {  // the second half
        float sum = kept * o[at(i, d)];         // u times shrink, since u is l times o
        for (int j = 0; j < kLanes; ++j) sum += p_tile[warp][j] * v_tile[j][d];
        o[at(i, d)] = sum / l_new;  // back to HBM, like m and l
      }
      if (lane == 0) m[row] = m_new, l[row] = l_new;  // one lane writes for all; `row` locates query i
    }
  }
}

constexpr ft::Device kGpu = ft::Device::cuda;

inline ft::Tensor flash1(const ft::Tensor& q, const ft::Tensor& k, const ft::Tensor& v) {
  const ft::Tensor o = ft::Tensor::zeros(q.shape(), ft::DType::f32, kGpu);
  const ft::Tensor m = ft::Tensor::full({B, H, T}, -INFINITY, ft::DType::f32, kGpu);
  const ft::Tensor l = ft::Tensor::zeros({B, H, T}, ft::DType::f32, kGpu);
  // On Flashtape's stream, the kernel runs after the ops that fill its inputs, and before any that read o.
  flash1_kernel<<<B * H, dim3(kLanes, kWarps), 0, ft::cuda_stream()>>>(
      q.data<float>(), k.data<float>(), v.data<float>(), o.mutable_data<float>(), m.mutable_data<float>(),
      l.mutable_data<float>());
  const cudaError_t status = cudaGetLastError();
  ft::require(status == cudaSuccess, "flash1: ", cudaGetErrorString(status));
  return o;
}

// The mean time of a call over half a second. Calls queue up in fives, to hide the cost of launching them.
inline double milliseconds(const std::function<ft::Tensor()>& call) {
  const auto start = std::chrono::steady_clock::now();
  std::chrono::duration<double, std::milli> elapsed{};
  int calls = 0;
  while (elapsed.count() < 500) {
    for (int i = 0; i < 5; ++i, ++calls) call();
    ft::synchronize(kGpu);
    elapsed = std::chrono::steady_clock::now() - start;
  }
  return elapsed.count() / calls;
}

// The root mean square of the difference, relative to that of the exact result.
inline double relative_error(const ft::Tensor& o, const ft::Var& exact) {
  return std::sqrt(ft::mean_squared_error(o.to(ft::DType::f32), exact).item() /
                   ft::mean(exact * exact).item());
}

inline ft::Tensor random_input() { return ft::random::normal({B, T, H, D}, 1, ft::DType::f32, kGpu); }
