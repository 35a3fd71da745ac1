// FlashAttention-3 forward. As in flash2, a tile of queries stays put while K and V stream past. What is new
// is that nothing waits for anything else:
//  - a producer thread keeps the next tiles coming, across the boundary between one Work and the next;
//  - a consumer starts this tile's Q K^T together with the last tile's P V;
//  - consumers take turns at the tensor cores, so one's softmax also hides under another's products.
// The last P V of a Work is started in the first step of the next, so short rows leave no bubble either.
#include "flashtape/ops/attention/flash3/formats.cuh"
#include "flashtape/ops/attention/flash3/staged_bias.cuh"
#include "flashtape/ops/attention/flash3/tensor_map.cuh"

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
  // With rules.
  MaskLine line;
  HeadRules<float> rules;

  template <bool kRules>
  __device__ int after(int key) const {
    return kRules ? line.next(key + kKeys, keys.end, kKeys) : key + kKeys;
  }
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

// With rules, each consumer warp's next block of the bias follows.
constexpr int kBiasBytes = 16 * kKeys * 2;

__device__ unsigned next_tile = 0;

template <int kQueries, bool kRules, class Format>
__device__ void produce(Shared<Format>& shared, const FusedCall& call, const Format& format,
                        const MaskTiles& mask_tiles, const Schedule& schedule) {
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
    if constexpr (kRules) {
      work.line = mask_tiles.of(s.index, tile.head, query);
      work.keys.begin = min(keys.end, work.line.next(work.keys.begin, keys.end, kKeys));
      work.rules = call.rules.of(s.index, tile.head, s.diagonal);
    }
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
    for (int key = work.keys.begin; key < work.keys.end; key = work.template after<kRules>(key)) {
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

template <class T, int D, int kConsumers, Extra kExtra, class Format>
__device__ void consume(Shared<Format>& shared, const FusedCall& call, const Format& format, float scale,
                        int consumer, int warp) {
  constexpr bool kDropout = kExtra == Extra::dropout, kRules = kExtra == Extra::rules;
  using Element = typename Format::Element;
  using Softmax = OnlineSoftmax<16, Format::kBoost>;
  const int warp_row = 64 * consumer + 16 * warp;
  const StagedBias<16, kKeys> bias(reinterpret_cast<char*>(&shared + 1) + warp_row / 16 * kBiasBytes);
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
    const int query = work.query + warp_row;
    if (kRules && call.rules.bias) bias.start(work.rules.bias, work.scores, query, work.keys.begin);
    shared.q_pipeline.wait(works);
    const auto q = shared.q[shared.q_pipeline.stage(works)].rows(64 * consumer);
    const Range unmasked = work.scores.columns_of_all(query, 16);
    bool guessing = true;  // that m will not rise, unless it just has

    const auto step = [&]<bool kFirst>(int key, int next) {
      const int stage = shared.k_pipeline.stage(steps);
      Accumulator<16, kKeys> s;
      shared.k_pipeline.wait(steps);
      const typename Format::Scales scales = shared.scales[stage];
      const bool mixed = kRules && work.line.mixed(key);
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
      float tile_scale = scale * scales.of_scores();
      const bool on_edge = !unmasked.covers(key, kKeys) || mixed;
      if constexpr (kRules) {
        FragmentRules<false, 16, kKeys> rules{s, work.rules, work.scores, query, key, scale};
        rules.cap();
        if (call.rules.bias) {
          bias.add_to<T>(s, 0, rules.scale);
          rules.scale = 1;
          if (next < work.keys.end) bias.start(work.rules.bias, work.scores, query, next);
        }
        rules.finish(mixed);
        tile_scale = rules.scale;
      }
      const bool guess = !kFirst && !kDropout && !on_edge && guessing && softmax.may_guess();
      bool rose = false;
      if (!guess) {
        if (on_edge && !kRules) mask(s, work.scores, query, key);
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
    int next = work.template after<kRules>(keys.begin);
    step.template operator()<true>(keys.begin, next);
#pragma unroll 1
    for (int key = next; key < keys.end; key = next)
      step.template operator()<false>(key, next = work.template after<kRules>(key));
    shared.q_pipeline.release(works++);
  });

  float inverse_l[2];
  shared.k_pipeline.wait(steps);
  start_pv(shared.k_pipeline.stage(steps));
  softmax.finish(call, statistic, rows, keep_scale, inverse_l);
  await_products<0>(o.sums, p);
  write(o.total(shared.scales[shared.k_pipeline.stage(steps)]), inverse_l, o_offset, rows);
}

template <class T, int D, int kConsumers, Extra kExtra, class Format>
__global__ void __launch_bounds__(128 + 128 * kConsumers, 1)
    flash3_forward_kernel(const __grid_constant__ FusedCall call, const __grid_constant__ Format format,
                          const __grid_constant__ MaskTiles mask_tiles,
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
        if (threadIdx.x == 0)
          produce<64 * kConsumers, kExtra == Extra::rules>(shared, call, format, mask_tiles, schedule);
      },
      [&](int consumer, int warp) {
        consume<T, D, kConsumers, kExtra>(shared, call, format, scale, consumer, warp);
      });
}

template <class T, int D, int kConsumers, Extra kExtra, class Format>
void launch_forward(const FusedCall& call, const Format& format) {
  const int64_t kv_bytes = int64_t{2} * Format::kBytes * call.keys * call.dim / call.group();
  const Schedule schedule(call.batch, call.heads, ceil_div(call.queries, 64 * kConsumers), kv_bytes);
  const Grid grid{std::min(schedule.size(), properties().multiprocessors), 128 + 128 * kConsumers,
                  sizeof(Shared<Format>) + (kExtra == Extra::rules ? 4 * kConsumers * kBiasBytes : 0)};
  launch(flash3_forward_kernel<T, D, kConsumers, kExtra, Format>, grid, call, format,
         MaskSummary(call, false, 64 * kConsumers, kKeys).tiles, schedule, float(call.scale));
}

template <class T, int D, int kConsumers, Extra kExtra>
void launch_16_bit(const FusedCall& call) {
  const Format16<T, D, 64 * kConsumers> format{
      tensor_map(call, call.q, call.query_rows, call.heads, 64 * kConsumers),
      tensor_map(call, call.k, call.key_rows, call.kv_heads, kKeys),
      tensor_map(call, call.v, call.key_rows, call.kv_heads, kKeys)};
  launch_forward<T, D, kConsumers, kExtra>(call, format);
}

}  // namespace

void Flash3Forward::cuda() const {
  if (call.batch == 0) return;
  dispatch_flash3(call, [&]<class T, int D, Extra kExtra>() {
    if constexpr (kExtra != Extra::rules) {
      if (call.backend == Backend::flash3_fp8)
        return with_fp8_inputs(
            call, [&](const Fp8Inputs& in) { launch_forward<T, D, 2, kExtra>(call, Format8<D>{in}); });
    }
    if constexpr (D == 64 && kExtra == Extra::none) {
      // Exponentials take as long as products here, and a third consumer keeps both units busy. On short
      // sequences its taller tiles waste more than that gains.
      if (call.queries >= 2048) return launch_16_bit<T, D, 3, kExtra>(call);
    }
    launch_16_bit<T, D, 2, kExtra>(call);
  });
}

}  // namespace ft::detail
