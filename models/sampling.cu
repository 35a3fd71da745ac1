// A block draws the token of one row. For top-k and top-p, the ids that they may keep are first put in order,
// from the likeliest down.
#include "flashtape/core/gpu.cuh"
#include "flashtape/models/sampling.h"
#include "flashtape/ops/sort/sort.h"

namespace ft::detail {
namespace {

using namespace gpu;

constexpr int kDrawWarps = 32;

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

// Rows are put in order together, so it also suppresses the ids under `widest` that are past a row's own
// vocabulary.
Tensor edited(const Tensor& logits, std::span<const Draw> draws, int widest) {
  const int width = int(logits.dim(1));
  std::vector<Edit> repeats, suppressions;
  for (int row = 0; row < logits.dim(0); ++row) {
    const auto penalty = float(draws[row].options.repetition_penalty);
    for (const int32_t id : draws[row].text.first(penalty == 1 ? 0 : draws[row].text.size())) {
      if (id < draws[row].vocab(width)) repeats.push_back({row * width + id, penalty});
    }
    for (const int32_t id : draws[row].suppressed(width)) suppressions.push_back({row * width + id, 0});
  }
  const Tensor result = logits.clone();
  for (int row = 0; row < logits.dim(0); ++row) {
    if (draws[row].vocab(width) < widest)
      result.select(0, row).slice(0, draws[row].vocab(width), width).fill(kSuppressedLogit);
  }
  for (const std::vector<Edit>* edits : {&repeats, &suppressions}) {
    if (edits->empty()) continue;
    launch(edit_kernel, threads_for(edits->size()), static_cast<const Edit*>(upload_items(*edits).raw()),
           edits->size(), logits.data<float>(), result.mutable_data<float>());
  }
  return result;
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
  const int32_t* order;  // if any row is sorted, each row's likeliest ids
  int ordered;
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
  const int id = best < 0 || row.is_greedy
                     ? best
                     : draw_from_row(row, scores, best, call.order + int64_t{blockIdx.x} * call.ordered);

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
  int ordered = 0;
  for (const Draw& draw : draws) {
    const SamplingOptions& o = draw.options;
    const int vocab = draw.vocab(width);
    settings.push_back({vocab, o.top_k > 0 ? std::min(o.top_k, vocab) : vocab, draw.inverse_temperature(),
                        float(o.top_p), float(o.min_p), float(draw.uniform), o.temperature == 0,
                        draw.sorts()});
    if (draw.sorts()) ordered = std::max(ordered, settings.back().top_k);
  }
  const Tensor on_gpu = upload_items(settings);
  const auto* rows = static_cast<const RowDraw*>(on_gpu.raw());
  const Tensor order =
      ordered > 0
          ? topk(scores.slice(1, 0, std::ranges::max(settings, {}, &RowDraw::vocab).vocab), ordered, 1)
                .indices
          : Tensor();
  dispatch_packed(logits.dtype(), /*wide=*/false, [&]<class T, int>() {
    launch_early(draw_kernel<T>, {logits.dim(0), 32 * kDrawWarps},
                 {logits.data<T>(), scores.data<T>(), logits.strides()[0], width, rows,
                  order.defined() ? order.data<int32_t>() : nullptr, ordered,
                  static_cast<Drawn*>(results.mutable_raw())});
  });
}

}  // namespace

// Logits that are to be edited are copied to f32. That and a long sort take memory, so they go some rows at a
// time.
void DrawOnGpu::cuda() const {
  constexpr int64_t kMostLogitsAtOnce = 1 << 23;  // Sorting takes about 30 bytes for each.
  constexpr int kLongSort = 1024;
  const int64_t width = logits.dim(1);
  int widest = 0;
  for (const Draw& draw : draws) widest = std::max(widest, draw.vocab(width));
  const bool edits = std::ranges::any_of(draws, [&](const Draw& draw) {
    return draw.options.repetition_penalty != 1 || !draw.suppressed(width).empty() ||
           draw.vocab(width) < widest;
  });
  const bool sorts_long = std::ranges::any_of(draws, [](const Draw& draw) {
    return draw.sorts() && (draw.options.top_k == 0 || draw.options.top_k > kLongSort);
  });
  const int64_t rows = ceil_div(kMostLogitsAtOnce * (sorts_long ? 1 : edits ? 4 : 64), width);
  for (int64_t begin = 0; begin < logits.dim(0); begin += rows) {
    const int64_t end = std::min(begin + rows, logits.dim(0));
    const Tensor part = logits.slice(0, begin, end), raw = edits ? part.to(DType::f32).contiguous() : part;
    const std::span<const Draw> own = draws.subspan(begin, end - begin);
    launch_draws(raw, edits ? edited(raw, own, widest) : raw, own, results.slice(0, begin, end));
  }
}

}  // namespace ft::detail
