// A block draws the token of one row. For top-k and top-p, the rows are first sorted from the likeliest token
// down.
#include <bit>
#include <cfloat>
#include <cub/device/device_radix_sort.cuh>

#include "flashtape/core/gpu.cuh"
#include "flashtape/models/sampling.h"

namespace ft::detail {
namespace {

using namespace gpu;

constexpr int kDrawWarps = 32;

// An integer that is smaller the larger the logit is.
__device__ uint32_t rank_of(float logit) {
  const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit);
  return logit < 0 ? bits : bits ^ 0x7FFFFFFF;
}

// A place may come many times, so this reads one tensor and writes another.
__global__ void penalise_kernel(const int32_t* places, int64_t count, const float* logits, float penalty,
                                float* out) {
  if (global_thread() >= count) return;
  const int32_t place = places[global_thread()];
  out[place] = logits[place] < 0 ? logits[place] * penalty : logits[place] / penalty;
}

Tensor with_repeats_penalised(const Tensor& logits, std::span<const Draw> draws, double penalty) {
  const int vocab = int(logits.dim(1));
  std::vector<int32_t> places;
  for (int row = 0; row < logits.dim(0); ++row) {
    for (const int32_t id : draws[row].text) {
      if (id < vocab) places.push_back(row * vocab + id);
    }
  }
  const Tensor on_gpu = Tensor::from(places).to(Device::cuda), result = logits.clone();
  launch(penalise_kernel, threads_for(on_gpu.numel()), on_gpu.data<int32_t>(), on_gpu.numel(),
         logits.data<float>(), float(penalty), result.mutable_data<float>());
  return result;
}

__global__ void sort_keys_kernel(const float* logits, int count, int vocab, uint64_t* keys, int32_t* ids) {
  const int i = int(global_thread());
  if (i >= count) return;
  keys[i] = uint64_t(i / vocab) << 32 | rank_of(logits[i]);
  ids[i] = i % vocab;
}

// Each row's ids by falling logit, and the lower of two equal ones first. One stable sort serves all rows.
Tensor ids_by_logit(const Tensor& logits) {
  const int count = int(logits.numel()), key_bits = 32 + std::bit_width(unsigned(logits.dim(0) - 1));
  const Tensor key_words = Tensor::empty({2, count, 2}, DType::i32, Device::cuda);
  const Tensor ids = Tensor::empty(logits.shape(), DType::i32, Device::cuda), sorted = Tensor::like(ids);
  auto* keys = static_cast<uint64_t*>(key_words.mutable_raw());
  launch(sort_keys_kernel, threads_for(count), logits.data<float>(), count, int(logits.dim(1)), keys,
         ids.mutable_data<int32_t>());
  size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, keys + count, ids.data<int32_t>(),
                                          sorted.mutable_data<int32_t>(), count, 0, key_bits, stream()),
          "sorting logits");
  };
  sort(nullptr);  // This call only sets `bytes`.
  sort(Tensor::empty({int64_t(bytes)}, DType::boolean, Device::cuda).mutable_raw());
  return sorted;
}

// The lowest id that has the largest logit, or -1 if any logit is not finite.
__device__ int likeliest(const float* logits, int vocab) {
  float best = -kInfinity<float>;
  int best_id = 0;
  bool is_finite = true;
#pragma unroll 16
  for (int id = threadIdx.x; id < vocab; id += 32 * kDrawWarps) {
    const float logit = logits[id];
    is_finite &= isfinite(logit);
    if (logit > best) best = logit, best_id = id;
  }
  __shared__ uint32_t least_rank;
  __shared__ int least_id;
  if (threadIdx.x == 0) least_rank = UINT32_MAX, least_id = vocab;
  if (__syncthreads_or(!is_finite)) return -1;
  atomicMin(&least_rank, rank_of(best));
  __syncthreads();
  if (rank_of(best) == least_rank) atomicMin(&least_id, best_id);
  __syncthreads();
  return least_id;
}

// The first of `count` places at which the running sum of weight(place) passes this share of the whole sum.
// In each round, every warp adds up a chunk of the places that are left, and one chunk stays.
template <class Weight>
__device__ int first_past(float share, int count, Weight weight) {
  __shared__ float sums[kDrawWarps];
  const int warp = threadIdx.x / 32;
  float target = 0;
  int begin = 0;
  for (int end = count; end - begin > 1;) {
    const int chunk = ceil_div(end - begin, kDrawWarps), chunk_end = min(end, begin + (warp + 1) * chunk);
    float sum = 0;
#pragma unroll 8
    for (int place = begin + warp * chunk + threadIdx.x % 32; place < chunk_end; place += 32)
      sum += weight(place);
    __syncthreads();  // The sums of the round before have been read.
    sum = warp_reduce(sum, Plus());
    if (threadIdx.x % 32 == 0) sums[warp] = sum;
    __syncthreads();

    if (end - begin == count) target = share * warp_reduce(sums[threadIdx.x % 32], Plus());
    // If rounding leaves the target past the end, this takes the last chunk that has any weight.
    int chosen = 0;
    float running = 0, before_chosen = 0;
    for (int i = 0; i < kDrawWarps; running += sums[i++]) {
      if (sums[i] > 0 && running <= target) chosen = i, before_chosen = running;
    }
    target -= before_chosen;
    begin += chosen * chunk;
    end = min(end, begin + chunk);
  }
  return begin;
}

struct DrawArguments {
  const float* logits;
  int32_t* ids;
  int vocab, top_k;
  float top_p, min_p, temperature = 0;
  const float* uniforms = nullptr;
  const int32_t* order = nullptr;  // each row's ids from the likeliest down, or null for 0, 1, 2 and so on
};

__device__ int draw_from_row(const DrawArguments& call, int row) {
  const float* logits = call.logits + row * call.vocab;
  const int best = likeliest(logits, call.vocab);
  if (best < 0 || call.temperature == 0) return best;

  const auto id_at = [&](int place) {
    return call.order != nullptr ? call.order[row * call.vocab + place] : place;
  };
  const auto weight = [&, largest = logits[best]](int place) {
    return expf((logits[id_at(place)] - largest) / call.temperature);
  };
  int kept = call.top_k;
  // Top-p is content with a sum that reaches its share without passing it.
  if (call.top_p < 1) kept = first_past(nextafterf(call.top_p, 0), kept, weight) + 1;
  return id_at(first_past(call.uniforms[row], kept, [&](int place) {
    const float value = weight(place);
    return value < call.min_p ? 0 : value;
  }));
}

__global__ void __launch_bounds__(32 * kDrawWarps) draw_kernel(const DrawArguments call) {
  await_earlier_kernels();
  const int id = draw_from_row(call, blockIdx.x);
  if (threadIdx.x == 0) call.ids[blockIdx.x] = id;
}

}  // namespace

void DrawOnGpu::cuda() const {
  const int vocab = int(logits.dim(1));
  const Tensor scores = options.repetition_penalty == 1
                            ? logits
                            : with_repeats_penalised(logits, draws, options.repetition_penalty);
  const int top_k = options.top_k > 0 ? std::min(options.top_k, vocab) : vocab;
  DrawArguments call{scores.data<float>(), ids.mutable_data<int32_t>(), vocab, top_k,
                     float(options.top_p), float(options.min_p)};
  Tensor uniforms, order;
  if (options.temperature > 0) {
    call.temperature = float(std::clamp<double>(options.temperature, FLT_MIN, FLT_MAX));
    std::vector<float> numbers;
    for (const Draw& draw : draws) numbers.push_back(float(draw.uniform));
    call.uniforms = (uniforms = Tensor::from(numbers).to(Device::cuda)).data<float>();
    if (options.top_k > 0 || options.top_p < 1) call.order = (order = ids_by_logit(scores)).data<int32_t>();
  }
  launch_early(draw_kernel, {logits.dim(0), 32 * kDrawWarps}, call);
}

}  // namespace ft::detail
