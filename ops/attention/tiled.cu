// Flash attention on the GPU's plain f32 units. A block of 16 x 16 threads owns one tile of rows and streams
// the other side's tiles through shared memory. Backward is two passes, one that owns queries (dQ) and one
// that owns keys (dK and dV), so it needs no atomics and repeats bit for bit.
#include "flashtape/ops/attention/schedule.cuh"
#include "flashtape/ops/attention/tiled.h"

namespace ft::detail {
namespace {

using namespace gpu;

// Head sizes are padded to D = 64, 128 or 256. Tiles shrink to match, to stay within any GPU's shared memory.
template <int D>
struct Tiling {
  static constexpr int kTile = 4096 / D;
  static constexpr int kEach = kTile / 16;  // rows (and columns) of a score tile for each thread

  using Rows = float[kTile][D + 4];  // the padding spreads a column over the banks
  using Square = float[kTile][kTile + 4];
  using Scores = float[kEach][kEach];
  using Sums = float[kEach][D / 16];

  __device__ static int row(int a) { return threadIdx.y + 16 * a; }
  __device__ static int column(int b) { return threadIdx.x + 16 * b; }
  __device__ static int element(int e) { return e / 4 * 64 + threadIdx.x * 4 + e % 4; }  // of a head

  template <class F>
  __device__ static void each_score(F f) {
    unrolled<kEach>([&](int a) { unrolled<kEach>([&](int b) { f(a, b); }); });
  }

  // Copies a tile from row `first` of one head; what is past `count` rows or the head size becomes zeros.
  __device__ static void load(Rows& to, const FusedCall& call, const Strided& x, int b, int first, int head,
                              int count) {
    const int64_t corner = b * x.batch + first * x.row + head * x.head;
#pragma unroll 4
    for (int n = threadIdx.y * 16 + threadIdx.x; n < kTile * D; n += 256) {
      const int i = n / D, d = n % D;
      to[i][d] = i < count && d < call.dim ? read(call.dtype, x.data, corner + i * x.row + d * x.column) : 0;
    }
  }

  __device__ static void write(const Sums& sums, const FusedCall& call, const Strided& x, int b, int first,
                               int head, int count) {
    unrolled<kEach>([&](int a) {
      const int64_t start = b * x.batch + (first + row(a)) * x.row + head * x.head;
      unrolled<D / 16>([&](int e) {
        if (row(a) >= count || element(e) >= call.dim) return;
        const int64_t at = start + element(e);
        if (call.dtype == DType::f32) static_cast<float*>(x.data)[at] = sums[a][e];
        if (call.dtype == DType::bf16) static_cast<BFloat16*>(x.data)[at] = narrow<BFloat16>(sums[a][e]);
        if (call.dtype == DType::f16) static_cast<Float16*>(x.data)[at] = narrow<Float16>(sums[a][e]);
      });
    });
  }

  // s = x y^T, summed in the order of d.
  __device__ static void dot_rows(Scores& s, const Rows& x, const Rows& y, int dim) {
    each_score([&](int a, int b) { s[a][b] = 0; });
#pragma unroll 4
    for (int d = 0; d < dim; d += 4) {
      Pack<float, 4> left[kEach], right[kEach];
      unrolled<kEach>([&](int a) {
        left[a] = detail::load<4>(&x[row(a)][d]), right[a] = detail::load<4>(&y[column(a)][d]);
      });
      unrolled<4>([&](int i) {
        each_score([&](int a, int b) { s[a][b] = fmaf(left[a].at[i], right[b].at[i], s[a][b]); });
      });
    }
  }

  // sums += s x. Each half warp owns whole rows of s, and shares them through `staging`.
  __device__ static void add_product(Sums& sums, const Scores& s, Square& staging, const Rows& x) {
    __syncwarp();
    each_score([&](int a, int b) { staging[row(a)][column(b)] = s[a][b]; });
    __syncwarp();
    Sums part = {};  // short sums round less
#pragma unroll 2
    for (int j = 0; j < kTile; j += 4) {
      Pack<float, 4> weights[kEach];
      unrolled<kEach>([&](int a) { weights[a] = detail::load<4>(&staging[row(a)][j]); });
      unrolled<4>([&](int i) {
        unrolled<D / 64>([&](int group) {
          const auto values = detail::load<4>(&x[j + i][element(4 * group)]);
          unrolled<kEach>([&](int a) {
            unrolled<4>([&](int e) { part[a][4 * group + e] += weights[a].at[i] * values.at[e]; });
          });
        });
      });
    }
    unrolled<kEach>([&](int a) { unrolled<D / 16>([&](int e) { sums[a][e] += part[a][e]; }); });
  }

  __device__ static void scale_row(Sums& sums, int a, float factor) {
    unrolled<D / 16>([&](int e) { sums[a][e] *= factor; });
  }

 private:
  __device__ static float read(DType dtype, const void* data, int64_t at) {
    if (dtype == DType::f32) return static_cast<const float*>(data)[at];
    const uint16_t bits = static_cast<const uint16_t*>(data)[at];
    return dtype == DType::bf16 ? widen(BFloat16{bits}) : widen(Float16{bits});
  }
};

template <int D, int kBuffers>
struct alignas(16) Shared {
  typename Tiling<D>::Rows rows[kBuffers];
  typename Tiling<D>::Square staging;
};

// What dropout multiplies one probability by.
__device__ __noinline__ float dropout_factor(const AttentionDropout& dropout, int b, int head, int query,
                                             int key) {
  const DropoutMask mask(dropout, b, head);
  const Bits bits = mask.draw(DropoutMask::group_of(query), DropoutMask::group_of(key));
  const int slot = DropoutMask::slot_of(query);
  const uint32_t word =
      slot < 2 ? (slot == 0 ? bits.word[0] : bits.word[1]) : (slot == 2 ? bits.word[2] : bits.word[3]);
  return mask.drops(word, DropoutMask::slot_of(key)) ? 0 : dropout.keep_scale();
}

template <int D>
__global__ void __launch_bounds__(256)
    tiled_forward_kernel(const __grid_constant__ FusedCall call, Schedule schedule, float scale) {
  using G = Tiling<D>;
  auto& shared = shared_memory<Shared<D, 3>>();
  auto &q = shared.rows[0], &k = shared.rows[1], &v = shared.rows[2];
  const Schedule::Work work = schedule[blockIdx.x];
  const int b = work.sequence;
  const Sequence sequence = call.sequence(b);
  const BandedMatrix& scores = sequence.scores;
  const int query = (schedule.tiles() - 1 - work.rank) * G::kTile;
  if (query >= scores.rows) return;
  G::load(q, call, call.q, b, sequence.first_query + query, work.head, scores.rows - query);

  typename G::Sums o = {};
  float m[G::kEach], l[G::kEach] = {};
  unrolled<G::kEach>([&](int a) { m[a] = -kInfinity<float>; });
  const Range keys = scores.columns_of(query, G::kTile);
  for (int key = keys.begin; key < keys.end; key += G::kTile) {
    __syncthreads();
    G::load(k, call, call.k, b, sequence.first_key + key, work.head / call.group(), keys.end - key);
    G::load(v, call, call.v, b, sequence.first_key + key, work.head / call.group(), keys.end - key);
    __syncthreads();
    typename G::Scores s;
    G::dot_rows(s, q, k, call.dim);
    unrolled<G::kEach>([&](int a) {  // online softmax
      const Range kept = scores.columns_of(query + G::row(a));
      float most = m[a];
      unrolled<G::kEach>([&](int c) {
        s[a][c] = kept.contains(key + G::column(c)) ? __fmul_rn(s[a][c], scale) : -kInfinity<float>;
        most = fmaxf(most, s[a][c]);
      });
      most = warp_reduce<16>(most, Max());
      const float base = most == -kInfinity<float> ? 0 : most;
      const float correction = math::exp(m[a] - base);
      m[a] = most;
      l[a] *= correction;
      G::scale_row(o, a, correction);
      unrolled<G::kEach>([&](int c) { l[a] += s[a][c] = math::exp(s[a][c] - base); });
    });
    if (call.dropout.threshold > 0) {
      G::each_score([&](int a, int c) {
        s[a][c] *= dropout_factor(call.dropout, b, work.head, query + G::row(a), key + G::column(c));
      });
    }
    G::add_product(o, s, shared.staging, v);
  }

  unrolled<G::kEach>([&](int a) {
    const float sum = warp_reduce<16>(l[a], Plus());
    G::scale_row(o, a, sum == 0 ? 0 : 1 / sum);
    if (threadIdx.x != 0 || query + G::row(a) >= scores.rows) return;
    const int64_t at = call.first_statistic(sequence, work.head) + query + G::row(a);
    static_cast<float*>(call.m)[at] = m[a];
    static_cast<float*>(call.l)[at] = sum;
  });
  G::write(o, call, call.o, b, sequence.first_query + query, work.head, scores.rows - query);
}

// Owning queries, a block has Q and dO, streams K and V, and also leaves delta = sum(dO * O) for the second
// pass. Owning keys, the roles swap and the same code computes the transposes of S and dP.
template <int D, bool kOwnsKeys>
__global__ void __launch_bounds__(256) tiled_backward_kernel(const __grid_constant__ FusedCall call,
                                                             Schedule schedule, float scale, float* delta) {
  using G = Tiling<D>;
  auto& shared = shared_memory<Shared<D, 4>>();
  auto &q = shared.rows[0], &d_o = shared.rows[1], &k = shared.rows[2], &v = shared.rows[3];
  const Schedule::Work work = schedule[blockIdx.x];
  const int b = work.sequence;
  const Sequence sequence = call.sequence(b);
  const BandedMatrix matrix = kOwnsKeys ? sequence.scores.transposed() : sequence.scores;
  const int own = (kOwnsKeys ? work.rank : schedule.tiles() - 1 - work.rank) * G::kTile;
  if (own >= matrix.rows) return;
  const auto load_queries = [&](int head, int first, int end) {
    G::load(q, call, call.q, b, sequence.first_query + first, head, end - first);
    G::load(d_o, call, call.d_o, b, sequence.first_query + first, head, end - first);
  };
  const auto load_keys = [&](int kv_head, int first, int end) {
    G::load(k, call, call.k, b, sequence.first_key + first, kv_head, end - first);
    G::load(v, call, call.v, b, sequence.first_key + first, kv_head, end - first);
  };

  typename G::Scores p, ds;
  if constexpr (kOwnsKeys) {
    load_keys(work.head, own, matrix.rows);
  } else {  // delta is the diagonal of dO O^T; summed as dP is, it cancels dP exactly for a row with one key
    load_queries(work.head, own, matrix.rows);
    G::load(v, call, call.o, b, sequence.first_query + own, work.head, matrix.rows - own);
    __syncthreads();
    G::dot_rows(ds, d_o, v, call.dim);
    unrolled<G::kEach>([&](int a) {
      if (threadIdx.x != threadIdx.y || own + G::row(a) >= matrix.rows) return;
      delta[call.first_statistic(sequence, work.head) + own + G::row(a)] = ds[a][a];
    });
  }

  typename G::Sums own_grad = {}, dv = {};  // dQ, or dK and dV
  const Range others = matrix.columns_of(own, G::kTile);
  const int first_head = kOwnsKeys ? work.head * call.group() : work.head;
  for (int head = first_head; head < first_head + (kOwnsKeys ? call.group() : 1); ++head) {
    for (int other = others.begin; other < others.end; other += G::kTile) {
      __syncthreads();
      kOwnsKeys ? load_queries(head, other, others.end) : load_keys(head / call.group(), other, others.end);
      __syncthreads();
      G::dot_rows(p, kOwnsKeys ? k : q, kOwnsKeys ? q : k, call.dim);
      G::dot_rows(ds, kOwnsKeys ? v : d_o, kOwnsKeys ? d_o : v, call.dim);
      G::each_score([&](int a, int c) {
        const int i = own + G::row(a), j = other + G::column(c);
        const int query = kOwnsKeys ? j : i, key = kOwnsKeys ? i : j;
        if (!matrix.columns_of(i).contains(j)) return void(p[a][c] = ds[a][c] = 0);
        const int64_t at = call.first_statistic(sequence, head) + query;
        const float l = static_cast<const float*>(call.l)[at];
        const float weight = math::exp(__fmul_rn(p[a][c], scale) - static_cast<const float*>(call.m)[at]);
        const float probability = l == 0 ? 0 : __fdividef(weight, l);
        const float keep = call.dropout.threshold > 0 ? dropout_factor(call.dropout, b, head, query, key) : 1;
        ds[a][c] = probability * (ds[a][c] * keep - delta[at]);
        p[a][c] = probability * keep;
      });
      G::add_product(own_grad, ds, shared.staging, kOwnsKeys ? q : k);
      if constexpr (kOwnsKeys) G::add_product(dv, p, shared.staging, d_o);
    }
  }

  const int first_row = (kOwnsKeys ? sequence.first_key : sequence.first_query) + own;
  unrolled<G::kEach>([&](int a) { G::scale_row(own_grad, a, scale); });
  G::write(own_grad, call, kOwnsKeys ? call.dk : call.dq, b, first_row, work.head, matrix.rows - own);
  if constexpr (kOwnsKeys) G::write(dv, call, call.dv, b, first_row, work.head, matrix.rows - own);
}

template <class F>
void dispatch_head_size(int dim, F f) {
  dim <= 64    ? f.template operator()<64>()
  : dim <= 128 ? f.template operator()<128>()
               : f.template operator()<256>();
}

Schedule schedule_for(const FusedCall& call, int heads, int length, int tile) {
  const int64_t streamed_bytes = int64_t{8} * std::max(call.queries, call.keys) * call.dim;
  return {call.batch, heads, ceil_div(length, tile), streamed_bytes};
}

}  // namespace

void TiledForward::cuda() const {
  dispatch_head_size(call.dim, [&]<int D>() {
    const Schedule schedule = schedule_for(call, call.heads, call.queries, Tiling<D>::kTile);
    launch(tiled_forward_kernel<D>, {schedule.size(), dim3(16, 16), sizeof(Shared<D, 3>)}, call, schedule,
           float(call.scale));
  });
}

void TiledBackward::cuda() const {
  dispatch_head_size(call.dim, [&]<int D>() {
    const auto pass = [&](auto kernel, int heads, int length) {
      const Schedule schedule = schedule_for(call, heads, length, Tiling<D>::kTile);
      launch(kernel, {schedule.size(), dim3(16, 16), sizeof(Shared<D, 4>)}, call, schedule, float(call.scale),
             workspace.mutable_data<float>());
    };
    pass(tiled_backward_kernel<D, false>, call.heads, call.queries);
    pass(tiled_backward_kernel<D, true>, call.kv_heads, call.keys);
  });
}

}  // namespace ft::detail
