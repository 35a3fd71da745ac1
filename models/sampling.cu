// A block draws the token of one row. For top-k and top-p, the rows are first sorted from the likeliest token
// down.
#include <bit>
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

// A row's settings.
struct RowDraw {
  int vocab, top_k;
  float inverse_temperature, top_p, min_p, uniform;
  bool is_greedy, is_sorted;
};

// A penalty of 0 suppresses the token.
struct Edit {
  int32_t place;
  float penalty;
};

template <class Item>
Tensor upload_items(const std::vector<Item>& items) {
  const Tensor bytes = Tensor::empty({int64_t(items.size() * sizeof(Item))}, DType::boolean, Device::cuda);
  upload(bytes.mutable_raw(), items.data(), bytes.bytes());
  return bytes;
}

// A place may come many times, so this reads one tensor and writes another.
__global__ void edit_kernel(const Edit* edits, int64_t count, const float* logits, float* out) {
  if (global_thread() >= count) return;
  const auto [place, penalty] = edits[global_thread()];
  out[place] = penalty == 0        ? kSuppressedLogit
               : logits[place] < 0 ? logits[place] * penalty
                                   : logits[place] / penalty;
}

Tensor edited(const Tensor& logits, std::span<const Draw> draws) {
  const int width = int(logits.dim(1));
  std::vector<Edit> repeats, suppressions;
  for (int row = 0; row < logits.dim(0); ++row) {
    const auto penalty = float(draws[row].options.repetition_penalty);
    for (const int32_t id : draws[row].text.first(penalty == 1 ? 0 : draws[row].text.size())) {
      if (id < width) repeats.push_back({row * width + id, penalty});
    }
    for (const int32_t id : draws[row].suppressed(width)) suppressions.push_back({row * width + id, 0});
  }
  if (repeats.empty() && suppressions.empty()) return logits;
  const Tensor result = logits.clone();
  for (const std::vector<Edit>* edits : {&repeats, &suppressions}) {
    if (edits->empty()) continue;
    launch(edit_kernel, threads_for(edits->size()), static_cast<const Edit*>(upload_items(*edits).raw()),
           edits->size(), logits.data<float>(), result.mutable_data<float>());
  }
  return result;
}

__global__ void sort_keys_kernel(const float* logits, const RowDraw* rows, int count, int width,
                                 uint64_t* keys, int32_t* ids) {
  const int i = int(global_thread());
  if (i >= count) return;
  keys[i] = uint64_t(i / width) << 32 | (i % width < rows[i / width].vocab ? rank_of(logits[i]) : UINT32_MAX);
  ids[i] = i % width;
}

// Each row's ids by falling logit, and the lower of two equal ones first. One stable sort serves all rows.
Tensor ids_by_logit(const Tensor& logits, const RowDraw* rows) {
  const int count = int(logits.numel()), key_bits = 32 + std::bit_width(unsigned(logits.dim(0) - 1));
  const Tensor key_words = Tensor::empty({2, count, 2}, DType::i32, Device::cuda);
  const Tensor ids = Tensor::empty(logits.shape(), DType::i32, Device::cuda), sorted = Tensor::like(ids);
  auto* keys = static_cast<uint64_t*>(key_words.mutable_raw());
  launch(sort_keys_kernel, threads_for(count), logits.data<float>(), rows, count, int(logits.dim(1)), keys,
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

// Combines term(id) over the ids under `count`. All of the block's threads get the result.
template <class Combine, class Term>
__device__ float reduce_row(int count, float identity, Combine combine, Term term) {
  __shared__ float of_warp[kDrawWarps];
  float total = identity;
#pragma unroll 16
  for (int id = threadIdx.x; id < count; id += 32 * kDrawWarps) total = combine(total, term(id));
  total = warp_reduce(total, combine);
  __syncthreads();  // The last reduction has been read.
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  return warp_reduce(of_warp[threadIdx.x % 32], combine);
}

// The lowest id that has the largest logit, or -1 if any logit is not finite.
template <class T>
__device__ int likeliest(const T* logits, int vocab) {
  int own_id = 0;
  float own = -kInfinity<float>;
  const float best = reduce_row(vocab, own, Max(), [&](int id) {
    const float logit = widen(logits[id]);
    if (logit > own) own = logit, own_id = id;
    return isfinite(logit) ? logit : kInfinity<float>;
  });
  __shared__ int least_id;
  if (threadIdx.x == 0) least_id = vocab;
  __syncthreads();
  if (own == best) atomicMin(&least_id, own_id);
  __syncthreads();
  return isfinite(best) ? least_id : -1;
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

template <class T>
struct DrawArguments {
  const T *logits, *scores;  // as the model gave them, and after any edits
  int64_t row_stride;
  int width;
  const RowDraw* rows;
  const int32_t* order;  // if any row is sorted, each row's ids from the likeliest down
  Drawn* results;
};

template <class T>
__device__ int draw_from_row(const RowDraw& row, const T* scores, int best, const int32_t* order) {
  const auto id_at = [&](int place) { return row.is_sorted ? order[place] : place; };
  const auto weight = [&, largest = widen(scores[best])](int place) {
    return expf((widen(scores[id_at(place)]) - largest) * row.inverse_temperature);
  };
  int kept = row.top_k;
  // Top-p is content with a sum that reaches its share without passing it.
  if (row.top_p < 1) kept = first_past(nextafterf(row.top_p, 0), kept, weight) + 1;
  return id_at(first_past(row.uniform, kept, [&](int place) {
    const float value = weight(place);
    return value < row.min_p ? 0 : value;
  }));
}

template <class T>
__global__ void __launch_bounds__(32 * kDrawWarps) draw_kernel(const DrawArguments<T> call) {
  await_earlier_kernels();
  const RowDraw row = call.rows[blockIdx.x];
  const int64_t first = blockIdx.x * call.row_stride;
  const T *logits = call.logits + first, *scores = call.scores + first;
  const int best = likeliest(scores, row.vocab);
  const int id = best < 0 || row.is_greedy ? best : draw_from_row(row, scores, best, call.order + first);

  const auto logit = [&](int other) { return widen(logits[other]); };
  const float largest = logits == scores && row.vocab == call.width
                            ? logit(max(best, 0))
                            : reduce_row(call.width, -kInfinity<float>, Max(), logit);
  const float total =
      reduce_row(call.width, 0, Plus(), [&](int other) { return math::exp(logit(other) - largest); });
  if (threadIdx.x == 0)
    call.results[blockIdx.x] = {isfinite(total) ? id : -1, logit(max(id, 0)) - largest - logf(total)};
}

void launch_draws(const Tensor& logits, const Tensor& scores, std::span<const Draw> draws,
                  const Tensor& results) {
  const int width = int(logits.dim(1));
  std::vector<RowDraw> settings;
  for (const Draw& draw : draws) {
    const SamplingOptions& o = draw.options;
    const int vocab = draw.vocab(width);
    settings.push_back({vocab, o.top_k > 0 ? std::min(o.top_k, vocab) : vocab, draw.inverse_temperature(),
                        float(o.top_p), float(o.min_p), float(draw.uniform), o.temperature == 0,
                        draw.sorts()});
  }
  const Tensor on_gpu = upload_items(settings);
  const auto* rows = static_cast<const RowDraw*>(on_gpu.raw());
  const Tensor order = std::ranges::any_of(draws, &Draw::sorts) ? ids_by_logit(scores, rows) : Tensor();
  dispatch_packed(logits.dtype(), /*wide=*/false, [&]<class T, int>() {
    launch_early(
        draw_kernel<T>, {logits.dim(0), 32 * kDrawWarps},
        {logits.data<T>(), scores.data<T>(), logits.strides()[0], width, rows,
         order.defined() ? order.data<int32_t>() : nullptr, static_cast<Drawn*>(results.mutable_raw())});
  });
}

}  // namespace

// Logits that are to be edited or sorted are copied to f32, some rows at a time.
void DrawOnGpu::cuda() const {
  constexpr int64_t kMostLogitsAtOnce = 1 << 23;  // Sorting takes about 40 bytes for each.
  const auto needs_copy = [&](const Draw& draw) {
    return draw.sorts() || draw.options.repetition_penalty != 1 || !draw.suppressed(logits.dim(1)).empty();
  };
  if (std::ranges::none_of(draws, needs_copy)) return launch_draws(logits, logits, draws, results);
  const int64_t rows = ceil_div(kMostLogitsAtOnce, logits.dim(1));
  for (int64_t begin = 0; begin < logits.dim(0); begin += rows) {
    const int64_t end = std::min(begin + rows, logits.dim(0));
    const Tensor copy = logits.slice(0, begin, end).to(DType::f32).contiguous();
    const std::span<const Draw> own = draws.subspan(begin, end - begin);
    launch_draws(copy, edited(copy, own), own, results.slice(0, begin, end));
  }
}

}  // namespace ft::detail
