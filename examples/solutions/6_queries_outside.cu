// Solutions to the exercises of lesson 6.
#include "../6_gpu_ladder.cuh"
#include "../checks/exercise.h"

constexpr int kColumns = D / kLanes;  // Each lane owns this many columns of o: lane, lane + 32, and so on.

// 6b. flash1_kernel, in FlashAttention-2's order. A block takes 16 queries of one head, one for each warp.
// The query's m and l, and the lane's columns of u, stay in registers until the last key.
__global__ void __launch_bounds__(kWarps* kLanes)
    queries_outside_kernel(const float* q, const float* k, const float* v, float* o) {
  __shared__ float q_tile[kWarps][D], k_tile[kLanes][D + 1], v_tile[kLanes][D], p_tile[kWarps][kLanes];
  const int batch = blockIdx.y / H, head = blockIdx.y % H, warp = threadIdx.y, lane = threadIdx.x;
  const auto at = [=](int token, int d) { return ((batch * T + token) * H + head) * D + d; };
  const int i = blockIdx.x * kWarps + warp;
  for (int d = lane; d < D; d += kLanes) q_tile[warp][d] = q[at(i, d)];
  float m = -INFINITY, l = 0, u[kColumns] = {};

  for (int first_key = 0; first_key < T; first_key += kLanes) {
    __syncthreads();
    for (int j = warp; j < kLanes; j += kWarps) {
      for (int d = lane; d < D; d += kLanes) {
        k_tile[j][d] = k[at(first_key + j, d)];
        v_tile[j][d] = v[at(first_key + j, d)];
      }
    }
    __syncthreads();

    float score = 0;
    for (int d = 0; d < D; ++d) score += q_tile[warp][d] * k_tile[lane][d];
    score *= rsqrtf(D);
    const float m_new = fmaxf(m, warp_max(score));
    const float shrink = expf(m - m_new), p = expf(score - m_new);
    m = m_new;
    l = l * shrink + warp_sum(p);
    p_tile[warp][lane] = p;
    __syncwarp();
    for (int c = 0; c < kColumns; ++c) {
      u[c] *= shrink;
      for (int j = 0; j < kLanes; ++j) u[c] += p_tile[warp][j] * v_tile[j][lane + c * kLanes];
    }
  }
  for (int c = 0; c < kColumns; ++c) o[at(i, lane + c * kLanes)] = u[c] / l;
}

ft::Tensor queries_outside(const ft::Tensor& q, const ft::Tensor& k, const ft::Tensor& v) {
  const ft::Tensor o = ft::Tensor::like(q);
  queries_outside_kernel<<<dim3(T / kWarps, B * H), dim3(kLanes, kWarps), 0, ft::cuda_stream()>>>(
      q.data<float>(), k.data<float>(), v.data<float>(), o.mutable_data<float>());
  return o;
}

// The checks, and main().
#include "../checks/6_queries_outside.cuh"
