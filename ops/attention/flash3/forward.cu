// FlashAttention-3 forward. As in flash2, a tile of queries stays put while K and V stream past. What is new
// is that nothing waits for anything else:
//  - a producer thread keeps the next tiles coming, across the boundary between one Work and the next;
//  - a consumer starts this tile's Q K^T together with the last tile's P V;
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
  // A step has one tile's K and the last tile's V. They arrive on K's barrier, but K is freed sooner.
  typename Format::Keys k[kStages];
  typename Format::Values v[kStages];
  typename Format::Scales scales[kStages];
  Pipeline<2> q_pipeline;
  Pipeline<kStages> k_pipeline;
  Pipeline<kStages, !std::is_empty_v<typename Format::Scales>> v_pipeline;
  WorkQueue<Work<Format>> queue;
};

__device__ unsigned next_tile = 0;

template <int kQueries, class Format>
__device__ void produce(Shared<Format>& shared, const FusedCall& call, const Format& format,
                        const Schedule& schedule) {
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

  unsigned works = 0, steps = 0;
  typename Format::Place last_place{};
  int last_key = 0;
  const auto finish_step = [&](Barrier& ready, typename Format::Scales scales) {
    const int stage = shared.k_pipeline.stage(steps);
    if (steps > 0) format.load_v_scale(scales, last_place, last_key);
    shared.v_pipeline.acquire(steps);
    shared.scales[stage] = scales;
    if (steps++ == 0) return ready.arrive();
    format.load_v(shared.v[stage], last_place, last_key, ready.expecting(sizeof(shared.v[0])));
  };
  shared.queue.produce(&next_tile, schedule.size(), describe, [&](const Work<Format>& work) {
    if (work.keys.size() == 0) return;
    auto& q = shared.q[shared.q_pipeline.stage(works)];
    format.load_q(q, work.place, shared.q_pipeline.acquire(works++).expecting(sizeof(q)));
    for (int key = work.keys.begin; key < work.keys.end; key += kKeys) {
      typename Format::Scales scales{};
      format.load_k_scale(scales, work.place, key);
      Barrier& ready = shared.k_pipeline.acquire(steps).expecting(sizeof(shared.k[0]));
      format.load_k(shared.k[shared.k_pipeline.stage(steps)], work.place, key, ready);
      finish_step(ready, scales);
      last_place = work.place, last_key = key;
    }
  });
  finish_step(shared.k_pipeline.acquire(steps).expecting(0), {});
}

template <class T, int D, int kConsumers, bool kDropout, class Format>
__device__ void consume(Shared<Format>& shared, const FusedCall& call, const Format& format, float scale,
                        int consumer, int warp) {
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

  // In the first step there is no V yet: the product runs on whatever is there, and is written nowhere.
  const auto start_pv = [&](int stage) {
    start_product<Element, kKeys * Format::kBytes, true>(o.sums, p, Format::by_element(shared.v[stage]));
  };
  const auto write = [&](Accumulator<16, D>& sums, const float(&factors)[2], int64_t offset, int count) {
    sums.scale_rows(factors);
    sums.template rounded<T>().write(static_cast<T*>(call.o.data) + offset + warp_row * call.o.row,
                                     call.o.row, count, call.dim);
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
    const int query = work.query + warp_row;
    const Range unmasked = work.scores.columns_of_all(query, 16);
    bool guessing = true;  // that m will not rise, unless it just has

    const auto step = [&]<bool kFirst>(int key) {
      const int stage = shared.k_pipeline.stage(steps);
      Accumulator<16, kKeys> s;
      shared.k_pipeline.wait(steps);
      const typename Format::Scales scales = shared.scales[stage];
      turns.await();
      start_product<Element, D * Format::kBytes, false>(s, q, shared.k[stage].rows());
      start_pv(stage);
      turns.pass();

      float inverse_l[2] = {}, correction[2] = {};
      if constexpr (kFirst) {
        softmax.finish(call, statistic, rows, keep_scale, inverse_l);
        softmax = {};
      }
      await_products<1>(s);
      shared.k_pipeline.release(steps);
      const float tile_scale = scale * scales.of_scores();
      const bool on_edge = !unmasked.covers(key, kKeys);
      const bool guess = !kFirst && !kDropout && !on_edge && guessing && softmax.may_guess();
      bool rose = false;
      if (!guess) {
        if (on_edge) mask(s, work.scores, query, key);
        rose = softmax.follow_maximum(s, tile_scale, correction);
      }

      await_products<0>(o.sums, p);
      shared.v_pipeline.release(steps++);
      const auto make_p = [&] {
        Accumulator<16, kKeys> e = s;
        const auto sums = softmax.exponentiate(e, tile_scale);
        if constexpr (kDropout) {
          for_dropped<false>(e, DropoutMask(call.dropout, work.sequence, work.head), query, key,
                             [](float& x) { x = 0; });
        }
        p = Format::rounded(e);
        pin(p);
        return sums;
      };
      auto sums = make_p();
      if (guess && !Softmax::guessed_right(sums)) {
        rose = softmax.follow_maximum(s, tile_scale, correction);
        sums = make_p();
      }
      softmax.add(sums);
      guessing = kFirst || !rose;
      if constexpr (kFirst) {
        write(o.total(scales), inverse_l, o_offset, rows);
        o = {};
        o_offset = work.o_offset, statistic = work.statistic + warp_row, rows = work.rows - warp_row;
      } else {
        o.settle(scales, key);
        if (rose) o.correct(correction);
      }
    };
    const Range keys = work.keys;
    step.template operator()<true>(keys.begin);
#pragma unroll 1
    for (int key = keys.begin + kKeys; key < keys.end; key += kKeys) step.template operator()<false>(key);
    shared.q_pipeline.release(works++);
  });

  float inverse_l[2];
  shared.k_pipeline.wait(steps);
  start_pv(shared.k_pipeline.stage(steps));
  softmax.finish(call, statistic, rows, keep_scale, inverse_l);
  await_products<0>(o.sums, p);
  write(o.total(shared.scales[shared.k_pipeline.stage(steps)]), inverse_l, o_offset, rows);
}

template <class T, int D, int kConsumers, bool kDropout, class Format>
__global__ void __launch_bounds__(128 + 128 * kConsumers, 1)
    flash3_forward_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ Format format,
                          const __grid_constant__ Schedule schedule, float scale) {
  auto& shared = shared_memory<Shared<Format>>();
  if (threadIdx.x == 0) {
    shared.queue.init(4 * kConsumers);
    shared.q_pipeline.init(1, 4 * kConsumers);
    shared.k_pipeline.init(2, 4 * kConsumers);
    shared.v_pipeline.init(1, 4 * kConsumers);
  }
  constexpr bool kTwoOutputs = sizeof(typename Format::Output) > 256;  // then consumers need every register
  split_roles<kConsumers, kConsumers == 3 ? 32
                          : kTwoOutputs   ? 24
                                          : 40>(
      [&](int) {
        if (threadIdx.x == 0) produce<64 * kConsumers>(shared, call, format, schedule);
      },
      [&](int consumer, int warp) {
        consume<T, D, kConsumers, kDropout>(shared, call, format, scale, consumer, warp);
      });
}

template <class T, int D, int kConsumers, bool kDropout, class Format>
void launch_forward(const FusedCall& call, const Format& format) {
  const int64_t kv_bytes = int64_t{2} * Format::kBytes * call.keys * call.dim / call.group();
  const Schedule schedule(call.batch, call.heads, ceil_div(call.queries, 64 * kConsumers), kv_bytes);
  const Grid grid{std::min(schedule.size(), properties().multiprocessors), 128 + 128 * kConsumers,
                  sizeof(Shared<Format>)};
  launch(flash3_forward_kernel<T, D, kConsumers, kDropout, Format>, grid, call, format, schedule,
         float(call.scale));
}

template <class T, int D, int kConsumers, bool kDropout>
void launch_16_bit(const FusedCall& call) {
  const Format16<T, D, 64 * kConsumers> format{
      tensor_map(call, call.q, call.query_rows, call.heads, 64 * kConsumers),
      tensor_map(call, call.k, call.key_rows, call.kv_heads, kKeys),
      tensor_map(call, call.v, call.key_rows, call.kv_heads, kKeys)};
  launch_forward<T, D, kConsumers, kDropout>(call, format);
}

}  // namespace

void Flash3Forward::cuda() const {
  if (call.batch == 0) return;
  dispatch_kernel<64, 128>(call, [&]<class T, int D, bool kDropout>() {
    if (call.backend == Backend::flash3_fp8) {
      return with_fp8_inputs(
          call, [&](const Fp8Inputs& in) { launch_forward<T, D, 2, kDropout>(call, Format8<D>{in}); });
    }
    if constexpr (D == 64 && !kDropout) {
      // Exponentials take as long as products here, and a third consumer keeps both units busy. On short
      // sequences its taller tiles waste more than that gains.
      if (call.queries >= 2048) return launch_16_bit<T, D, 3, kDropout>(call);
    }
    launch_16_bit<T, D, 2, kDropout>(call);
  });
}

}  // namespace ft::detail
