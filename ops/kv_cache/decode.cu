// A block is one warp, with one run of one KV head. The query heads that share that head are the rows of its
// products, so the cache is read once. Nothing is pipelined: many resident warps keep enough copies in
// flight.
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/attention/tensor_core/tensor_core.cuh"
#include "flashtape/ops/kv_cache/decode.h"
#include "flashtape/ops/tensor_cores/ampere.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::ampere;

constexpr int kKeys = 16;  // which never cross a page

template <class T, int D>
__global__ void __launch_bounds__(32)
    decode_kernel(const __grid_constant__ DecodeCall call, int row_tiles, float scale) {
  __shared__ Tile<T, kKeys, D> k, v;
  const unsigned place = blockIdx.x / row_tiles;
  const int kv_head = place % call.kv_heads, b = place / call.kv_heads % call.batch,
            split = place / call.kv_heads / call.batch;
  const int first_row = blockIdx.x % row_tiles * 16, rows = min(16, call.group() - first_row);
  const int head = kv_head * call.group() + first_row;
  const BandedMatrix scores = call.scores(b);
  const Range keys = call.keys_of(scores, split), seen = scores.columns_of(0);

  Operand<16, D> q;
  k.template load<32>(call.q.at<T>(b, 0, head), call.q.head, rows, call.dim);
  int64_t at = keys.size() > 0 ? call.pages.offset(b, keys.begin, kv_head) : 0;
  await_copies();
  unrolled<D / 16>([&](int d) { k.view().left(0, d, q.block[0][d]); });

  Accumulator<16, D> o{};
  OnlineSoftmax<16> softmax;
  float factors[2];
  const auto rules_of = [&](int r) {
    return call.rules.of(b, head + min(8 * r + lane_row(), rows - 1), scores.columns - 1);
  };
  for (int key = keys.begin; key < keys.end; key += kKeys) {
    __syncwarp();
    k.template load<32>(static_cast<const T*>(call.pages.k) + at, call.dim, keys.end - key, call.dim);
    v.template load<32>(static_cast<const T*>(call.pages.v) + at, call.dim, keys.end - key, call.dim);
    if (key + kKeys < keys.end) at = call.pages.offset(b, key + kKeys, kv_head);
    await_copies();
    Accumulator<16, kKeys> s{};
    multiply<T, D>(s, q, k.view().t());
    s.scale(scale);
    if (call.rules.any())
      s.each([&](float& x, int r, int c) { x = rules_of(r).score(x, 0, key + c + lane_column()); });
    s.each([&](float& x, int, int c) { x = seen.contains(key + c + lane_column()) ? x : -kInfinity<float>; });
    if (softmax.follow_maximum(s, 1, factors)) o.scale_rows(factors);
    softmax.add(softmax.exponentiate(s, 1));
    multiply<T, kKeys>(o, s.template rounded<T>(), v.view());
  }

  const int64_t first = (int64_t{split} * call.batch + b) * call.heads + head;
  softmax.finish(call, first, rows, 1, factors);
  o.each([&](float& x, int r, int c) {
    const int row = 8 * r + lane_row(), d = c + lane_column();
    if (row < rows && d < call.dim)
      static_cast<float*>(call.o.data)[(first + row) * call.dim + d] = x * factors[r];
  });
}

}  // namespace

void TensorCoreDecode::cuda() const {
  const int row_tiles = ceil_div(call.group(), 16);
  dispatch_kernel<64, 128, 256>(call, [&]<class T, int D>() {
    launch(decode_kernel<T, D>, {int64_t{call.splits} * call.batch * call.kv_heads * row_tiles, 32}, call,
           row_tiles, float(call.scale));
  });
}

FT_INSTANTIATE_FOR_GPU(Rows, DecodeRun);

}  // namespace ft::detail
