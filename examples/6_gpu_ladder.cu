// Lesson 6: a plain FlashAttention-1 kernel, checked and then timed beside the library's kernels.
#include <flashtape/cuda.h>

#include <chrono>
#include <functional>
#include <string>

#include "lesson.h"

constexpr int B = 4, T = 4096, H = 16, D = 128;
constexpr int kQueries = 16, kKeys = 32;  // of a tile: a warp for each query, and a lane for each key
constexpr unsigned kAllLanes = 0xffffffff;
static_assert(T % kQueries == 0 && T % kKeys == 0);

__device__ float warp_max(float x) {
  for (int step = 16; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

__device__ float warp_sum(float x) {
  for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// A block takes one head. q, k, v and o are [B, T, H, D], and m and l [B, H, T].
// o and l start at 0, and m at -infinity.
__global__ void __launch_bounds__(kQueries* kKeys)
    flash1_kernel(const float* q, const float* k, const float* v, float* o, float* m, float* l) {
  // In SRAM. The extra column puts the rows of k, which a warp reads side by side, in different banks.
  __shared__ float q_tile[kQueries][D], k_tile[kKeys][D + 1], v_tile[kKeys][D], p_tile[kQueries][kKeys];
  const int batch = blockIdx.x / H, head = blockIdx.x % H, warp = threadIdx.y, lane = threadIdx.x;
  const auto at = [=](int token, int d) { return ((batch * T + token) * H + head) * D + d; };

  for (int first_key = 0; first_key < T; first_key += kKeys) {
    __syncthreads();  // every warp has finished with the last keys
    for (int j = warp; j < kKeys; j += kQueries) {
      for (int d = lane; d < D; d += kKeys) {
        k_tile[j][d] = k[at(first_key + j, d)];
        v_tile[j][d] = v[at(first_key + j, d)];
      }
    }
    __syncthreads();

    for (int i = warp; i < T; i += kQueries) {
      const int row = blockIdx.x * T + i;
      const float m_old = m[row], l_old = l[row];  // from HBM, like q and o
      for (int d = lane; d < D; d += kKeys) q_tile[warp][d] = q[at(i, d)];
      __syncwarp();

      float score = 0;
      for (int d = 0; d < D; ++d) score += q_tile[warp][d] * k_tile[lane][d];
      score *= rsqrtf(D);
      const float m_new = fmaxf(m_old, warp_max(score));
      const float p = expf(score - m_new);
      const float kept = l_old * expf(m_old - m_new);
      const float l_new = kept + warp_sum(p);
      p_tile[warp][lane] = p;
      __syncwarp();

      for (int d = lane; d < D; d += kKeys) {  // now the lanes share out the columns of o
        float sum = kept * o[at(i, d)];
        for (int j = 0; j < kKeys; ++j) sum += p_tile[warp][j] * v_tile[j][d];
        o[at(i, d)] = sum / l_new;  // back to HBM, like m and l
      }
      if (lane == 0) m[row] = m_new, l[row] = l_new;
    }
  }
}

constexpr ft::Device kGpu = ft::Device::cuda;

ft::Tensor flash1(const ft::Tensor& q, const ft::Tensor& k, const ft::Tensor& v) {
  const ft::Tensor o = ft::Tensor::zeros(q.shape(), ft::DType::f32, kGpu);
  const ft::Tensor m = ft::Tensor::full({B, H, T}, -INFINITY, ft::DType::f32, kGpu);
  const ft::Tensor l = ft::Tensor::zeros({B, H, T}, ft::DType::f32, kGpu);
  // On Flashtape's stream, the kernel runs after the ops that fill its inputs, and before any that read o.
  flash1_kernel<<<B * H, dim3(kKeys, kQueries), 0, ft::cuda_stream()>>>(
      q.data<float>(), k.data<float>(), v.data<float>(), o.mutable_data<float>(), m.mutable_data<float>(),
      l.mutable_data<float>());
  const cudaError_t status = cudaGetLastError();
  ft::require(status == cudaSuccess, "flash1: ", cudaGetErrorString(status));
  return o;
}

// The mean time of a call over half a second. Calls queue up in fives, to hide the cost of launching them.
double milliseconds(const std::function<ft::Tensor()>& call) {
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

void lesson() {
  const auto draw = [] { return ft::random::normal({B, T, H, D}, 1, ft::DType::f32, kGpu); };
  const ft::Tensor q = draw(), k = draw(), v = draw();
  const ft::Var exact = ft::attention(q, k, v, {.backend = ft::Backend::tiled});
  const auto error_of = [&](const ft::Tensor& o) {  // root mean square, relative to that of the result
    return std::sqrt(ft::mean_squared_error(o.to(ft::DType::f32), exact).item() /
                     ft::mean(exact * exact).item());
  };
  std::printf("%s; forward, B %d, T %d, H %d, D %d\n", ft::describe(kGpu).c_str(), B, T, H, D);
  check(error_of(flash1(q, k, v)) < 1e-4, "flash1 gives the library's result");

  std::printf("\n%-11s %-5s %8s %8s %10s %8s\n", "rung", "dtype", "ms", "TFLOP/s", "memory", "error");
  bool accurate = true;
  const auto rung = [&](const std::string& name, ft::DType dtype, double tolerance) {
    const ft::Tensor qs = q.to(dtype), ks = k.to(dtype), vs = v.to(dtype);
    std::function<ft::Tensor()> call = [&] { return flash1(qs, ks, vs); };
    std::printf("%-11s %-5s ", name.c_str(), std::string(ft::name_of(dtype)).c_str());
    if (name != "flash1") {
      const ft::AttentionOptions options{.backend = ft::parse_backend(name)};
      call = [&, options] { return ft::attention(qs, ks, vs, options).value(); };
      try {
        call();
      } catch (const ft::Error& error) {  // this GPU is too old, or too small
        std::printf("skipped: %s\n", error.what());
        return;
      }
    }
    const double error = error_of(call());
    ft::memory::reset_peak(kGpu);
    const double ms = milliseconds(call);
    const ft::memory::Usage usage = ft::memory::usage(kGpu);
    std::printf("%8.2f %8.1f %10s %8.0e\n", ms, 4.0 * B * H * T * T * D / ms / 1e9,
                ft::memory::format_bytes(usage.peak - usage.live).c_str(), error);
    accurate = accurate && error < tolerance;
  };
  for (const char* name : {"unfused", "flash1", "tiled"}) rung(name, ft::DType::f32, 1e-4);
  for (const char* name : {"unfused", "flash2", "flash3"}) rung(name, ft::DType::bf16, 0.02);
  rung("flash3-fp8", ft::DType::bf16, 0.1);
  check(accurate, "each rung is as exact as its number format allows");
}

int main() {
  if (ft::cuda_available()) return run_lesson(lesson);
  std::puts("skipped: this lesson needs a GPU");
  return 77;
}
