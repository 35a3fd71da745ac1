// FlashAttention-3 forward. As in flash2, a tile of queries stays put while K and V stream past. What is new is
// that nothing waits for anything else:
//  - a producer thread keeps the next tiles coming, across the boundary between one Work and the next;
//  - a consumer starts this tile's Q K^T together with the last tile's P V, and does softmax while P V runs;
//  - consumers take turns at the tensor cores, so one's softmax also hides under another's products.
// The last P V of a Work is started in the first step of the next, so short rows leave no bubble either.
#include "flashtape/ops/attention/flash3/formats.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

constexpr int kKeys = kForwardKeys;

// Up to 64 queries for each consumer.
template <class Format>
struct Work {
  typename Format::Place place;
  BandedMatrix scores;
  int sequence, head, query, rows;
  Range keys;
  int64_t o_offset, statistic;
};

template <class Format>
struct Shared {
  static constexpr int kStages = sizeof(typename Format::Keys) > 16 * 1024 ? 2 : 4;

  typename Format::Queries q[2];
  typename Format::Keys k[kStages];
  typename Format::Values v[kStages];
  Pipeline<2> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline;
  WorkQueue<Work<Format>> queue;
};

__device__ unsigned next_tile = 0;

template <int kQueries, class Format>
__device__ void produce(Shared<Format>& shared, const FusedCall& call, const Format& format, const Schedule& schedule) {
  // Tiles are counted from the last query, so that the short one is where a causal mask makes it cheap.
  // With 8 bits they must line up with the scales' blocks.
  const auto describe = [&](unsigned index, Work<Format>& work) {
    const Schedule::Work tile = schedule[index];
    const Sequence s = call.sequence(tile.sequence);
    const int end = round_up(s.scores.rows, kQueries % 128 == 0 ? 128 : 64) - tile.rank * kQueries;
    const int query = max(0, end - kQueries), rows = min(end, s.scores.rows) - query;
    if (end <= 0) return false;
    work.place = format.place(call, s, tile.head, query);
    work.scores = s.scores;
    work.sequence = s.index, work.head = tile.head, work.query = query, work.rows = rows;
    const Range keys = s.scores.columns_of(query, rows);
    work.keys = {keys.begin / kKeys * kKeys, keys.end};
    work.o_offset = s.index * call.o.batch + (s.first_query + query) * call.o.row + tile.head * call.o.head;
    work.statistic = call.first_statistic(s, tile.head) + query;
    return true;
  };
  const auto acquire = [](auto& pipeline, unsigned count, int bytes) -> Barrier& {
    Barrier& ready = pipeline.acquire(count);
    ready.arrive_expecting(bytes);
    return ready;
  };

  // V is loaded one step behind K, as it is used.
  unsigned works = 0, steps = 0;
  typename Format::Place v_place{};
  int v_key = 0;
  const auto load_v = [&] {
    if (steps == 0) return;
    auto& tile = shared.v[shared.v_pipeline.stage(steps - 1)];
    format.load_v(tile, v_place, v_key, acquire(shared.v_pipeline, steps - 1, sizeof(tile)));
  };
  shared.queue.produce(&next_tile, schedule.size(), describe, [&](const Work<Format>& work) {
    if (work.keys.size() == 0) return;
    auto& q = shared.q[shared.q_pipeline.stage(works)];
    format.load_q(q, work.place, acquire(shared.q_pipeline, works++, sizeof(q)));
    for (int key = work.keys.begin; key < work.keys.end; key += kKeys, ++steps) {
      auto& k = shared.k[shared.k_pipeline.stage(steps)];
      format.load_k(k, work.place, key, acquire(shared.k_pipeline, steps, sizeof(k)));
      load_v();
      v_place = work.place, v_key = key;
    }
  });
  load_v();
}

template <class T, int D, int kConsumers, bool kDropout, class Format>
__device__ void consume(Shared<Format>& shared, const FusedCall& call, const Format& format, float scale, int consumer, int warp, int variant) {
  using Element = typename Format::Element;
  using Softmax = OnlineSoftmax<16, Format::kBoost>;
  const int warp_row = 64 * consumer + 16 * warp;
  const Turns<kConsumers> turns(consumer);
  const float keep_scale = kDropout ? call.dropout.keep_scale() : 1;
  unsigned works = 0, steps = 0;

  // Of the Work whose last product with V is still to come.
  typename Format::Output o;
  Operand<16, kKeys * Format::kBytes / 2> p{};
  Softmax softmax;
  int64_t o_offset = 0, statistic = 0;
  int rows = 0;

  // Before the first step there is no V: the product runs on whatever is there, and is written nowhere.
  const auto start_pv = [&] {
    if (steps > 0) shared.v_pipeline.wait(steps - 1);
    start_product<Element, kKeys * Format::kBytes, true>(o.sums, p, Format::by_element(shared.v[shared.v_pipeline.stage(steps - 1)]));
  };
  const auto write = [&](Accumulator<16, D>& sums, const float(&factors)[2], int64_t offset, int count) {
    sums.scale_rows(factors);
    sums.template rounded<T>().write(static_cast<T*>(call.o.data) + offset + warp_row * call.o.row, call.o.row, count, call.dim);
  };

  shared.queue.consume([&](const Work<Format>& work) {
    if (work.keys.size() == 0) {
      float zeros[2];
      Accumulator<16, D> nothing{};
      Softmax().finish(call, work.statistic + warp_row, work.rows - warp_row, 0, zeros);
      return write(nothing, zeros, work.o_offset, work.rows - warp_row);
    }
    shared.q_pipeline.wait(works);
    const auto q = shared.q[shared.q_pipeline.stage(works)].rows(64 * consumer);

    const auto step = [&]<bool kFirst>(int key) {
      Accumulator<16, kKeys> s;
      shared.k_pipeline.wait(steps);
      if (variant == 0) turns.await();
      start_product<Element, D * Format::kBytes, false>(s, q, shared.k[shared.k_pipeline.stage(steps)].rows());
      start_pv();
      if (variant == 0) turns.pass();

      float inverse_l[2], correction[2];
      if constexpr (kFirst) {
        softmax.finish(call, statistic, rows, keep_scale, inverse_l);
        softmax = {};
      }
      const int query = work.query + warp_row;
      const bool on_edge = !work.scores.keeps_all(query, 16, key, kKeys);
      const float tile_scale = scale * format.score_scale(work.place, key);
      await_products<1>(s);
      shared.k_pipeline.release(steps);
      if (on_edge) mask(s, work.scores, query, key);
      const bool rose = softmax.update(s, tile_scale, correction);
      if constexpr (kDropout) {
        for_dropped<false>(s, DropoutMask(call.dropout, work.sequence, work.head), query, key, [](float& x) { x = 0; });
      }

      pin(s);
      await_products<0>(o.sums, p);
      if (steps > 0) shared.v_pipeline.release(steps - 1);
      ++steps;
      p = Format::rounded(s);
      if constexpr (kFirst) {
        write(o.total(), inverse_l, o_offset, rows);
        o = {};
        o_offset = work.o_offset, statistic = work.statistic + warp_row, rows = work.rows - warp_row;
      } else {
        o.settle();
        if (rose) o.correct(correction);
      }
      o.expect(format, work.place, key);
      pin(p);
    };
    const Range keys = work.keys;
    step.template operator()<true>(keys.begin);
#pragma unroll 1
    for (int key = keys.begin + kKeys; key < keys.end; key += kKeys) step.template operator()<false>(key);
    shared.q_pipeline.release(works++);
  });

  float inverse_l[2];
  start_pv();
  softmax.finish(call, statistic, rows, keep_scale, inverse_l);
  await_products<0>(o.sums, p);
  write(o.total(), inverse_l, o_offset, rows);
}

template <class T, int D, int kConsumers, bool kDropout, class Format>
__global__ void __launch_bounds__(128 + 128 * kConsumers, 1)
    flash3_forward_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ Format format, const __grid_constant__ Schedule schedule, float scale, int variant) {
  auto& shared = shared_memory<Shared<Format>>();
  if (threadIdx.x == 0) {
    shared.queue.init(4 * kConsumers);
    shared.q_pipeline.init(1, 4 * kConsumers);
    shared.k_pipeline.init(1, 4 * kConsumers);
    shared.v_pipeline.init(1, 4 * kConsumers);
  }
  split_roles<kConsumers>([&] { produce<64 * kConsumers>(shared, call, format, schedule); },
                          [&](int consumer, int warp) { consume<T, D, kConsumers, kDropout>(shared, call, format, scale, consumer, warp, variant); });
}

int knob(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }

template <class T, int D, int kConsumers, bool kDropout, class Format>
void launch_forward(const FusedCall& call, const Format& format) {
  const int64_t kv_bytes = int64_t{2} * Format::kBytes * call.keys * call.dim / call.group();
  const Schedule schedule(call.batch, call.heads, ceil_div(call.queries, 64 * kConsumers), kv_bytes);
  const Grid grid{std::min(schedule.size(), properties().multiprocessors), 128 + 128 * kConsumers, sizeof(Shared<Format>)};
  launch(flash3_forward_kernel<T, D, kConsumers, kDropout, Format>, grid, call, format, schedule, float(call.scale), knob("FTURN"));
}

template <class T, int D, int kConsumers, bool kDropout>
void launch_16_bit(const FusedCall& call) {
  const Format16<T, D, 64 * kConsumers> format{tensor_map(call, call.q, call.query_rows, call.heads, 64 * kConsumers),
                                               tensor_map(call, call.k, call.key_rows, call.kv_heads, kKeys),
                                               tensor_map(call, call.v, call.key_rows, call.kv_heads, kKeys)};
  launch_forward<T, D, kConsumers, kDropout>(call, format);
}

}  // namespace

void Flash3Forward::cuda() const {
  if (call.batch == 0) return;
  dispatch_kernel<64, 128>(call, [&]<class T, int D, bool kDropout>() {
    if (call.backend == Backend::flash3_fp8) {
      return with_fp8_inputs(call, [&](const Fp8Inputs& in) { launch_forward<T, D, 2, kDropout>(call, Format8<D>{in}); });
    }
    if constexpr (D == 64 && !kDropout) {
      if (knob("FCONS") != 2) return launch_16_bit<T, D, 3, kDropout>(call);
    }
    launch_16_bit<T, D, 2, kDropout>(call);
  });
}

}  // namespace ft::detail
