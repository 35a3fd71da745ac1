// FlashAttention-3 forward. As in flash2, a tile of queries stays put while K and V stream past. What is new
// is that nothing waits for anything else:
//  - a producer thread keeps the next tiles coming, across the boundary between one Work and the next;
//  - a consumer starts this tile's Q K^T together with the last tile's P V;
//  - consumers take turns at the tensor cores, so one's softmax also hides under another's products.
// The last P V of a Work is started in the first step of the next, so short rows leave no bubble either.
//
// Keys are visited from the last to the first. Under a causal mask the first step is then the only one that
// needs masking. A trained model's high scores lie near the diagonal, which sets m at once, and often at the
// first keys, its "attention sink". A warp that has met such a sink does not guess there that m will stay.
#include "flashtape/ops/attention/flash3/formats.cuh"
#include "flashtape/ops/attention/flash3/staged_bias.cuh"
#include "flashtape/ops/attention/flash3/tensor_map.cuh"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

// Up to 64 queries for each consumer.
template <class Format>
struct Work {
  typename Format::Place place;
  BandedMatrix scores;
  int sequence, head, query, rows;
  TileWalk<Format::kKeys> keys;
  float sink;
  int64_t o_offset, statistic;
  HeadRules<float> rules;  // from Extra::relative on
};

template <class Format>
struct Shared {
  // A short Work is over sooner than a load takes, so the producer runs as far ahead as there is room for.
  static constexpr int kQueryStages = Format::kBytes == 1 ? 2 : 64 * 1024 / sizeof(typename Format::Queries);
  static constexpr int kStages = sizeof(typename Format::Keys) > 16 * 1024 ? 2 : 4;

  typename Format::Queries q[kQueryStages];
  // A step has one tile's K and the last tile's V. They arrive on K's barrier, but K is freed sooner.
  typename Format::Keys k[kStages];
  typename Format::Values v[kStages];
  typename Format::Scales scales[kStages];
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline;
  Pipeline<kStages, !std::is_empty_v<typename Format::Scales>> v_pipeline;
  WorkQueue<Work<Format>, std::max(2, kQueryStages)> queue;
};

// With rules, each consumer warp's next block of the bias follows.
constexpr int kBiasKeys = 128, kBiasBytes = 16 * kBiasKeys * 2;

__device__ unsigned next_tile = 0;

template <int kQueries, Extra kExtra, class Format>
struct Producer {
  static constexpr bool kRuns = kExtra != Extra::none;
  static constexpr int kKeys = Format::kKeys;
  using Scales = typename Format::Scales;

  Shared<Format>& shared;
  const FusedCall& call;
  const Format& format;
  const Schedule& schedule;
  unsigned works = 0, steps = 0;
  // The tile whose V goes with the next step.
  typename Format::Place v_place{};
  int v_key = 0;

  __device__ void run() {
    shared.queue.produce(
        &next_tile, schedule.size(),
        [&](unsigned index, Work<Format>& work) { return describe(index, work); },
        [&](const Work<Format>& work) { feed(work); });
    load_v(shared.k_pipeline.acquire(steps).expecting(0), {});
  }

  // Tiles are counted from the last query, so that the short one is where a causal mask makes it cheap.
  // With 8 bits they must line up with the scales' blocks.
  __device__ bool describe(unsigned index, Work<Format>& work) const {
    const Schedule::Work tile = schedule[index];
    const Sequence s = call.sequence(tile.sequence);
    const int end = round_up(s.scores.rows, kQueries % 128 == 0 ? 128 : 64) - tile.rank * kQueries;
    const int query = max(0, end - kQueries), rows = min(end, s.scores.rows) - query;
    if (end <= 0) return false;
    work.place = format.place(call, s, tile.head, query);
    work.scores = s.scores;
    work.sequence = s.index, work.head = tile.head, work.query = query, work.rows = rows;
    work.keys = {s.scores.columns_of(query, rows),
                 kRuns ? call.rules.by_query.last_run(s.index, tile.head / call.group(), query) : nullptr};
    work.sink = call.rules.sink(tile.head);
    work.o_offset = s.index * call.o.batch + (s.first_query + query) * call.o.row + tile.head * call.o.head;
    work.statistic = call.first_statistic(s, tile.head) + query;
    if constexpr (kExtra >= Extra::relative) work.rules = call.rules.of(s.index, tile.head, s.diagonal);
    return true;
  }

  // A single buffer for Q is freed later than those of the first step, so then Q waits in L2 and goes second.
  __device__ void feed(const Work<Format>& work) {
    TileWalk<kKeys> keys = work.keys;
    if (keys.done()) return;
    if constexpr (Shared<Format>::kQueryStages == 1) {
      format.prefetch_q(work.place);
      load_step(work, keys.position);
      keys.template advance<kRuns>();
    }
    auto& q = shared.q[shared.q_pipeline.stage(works)];
    format.load_q(q, work.place, shared.q_pipeline.acquire(works++).expecting(sizeof(q)));
    for (; !keys.done(); keys.template advance<kRuns>()) load_step(work, keys.position);
  }

  __device__ void load_step(const Work<Format>& work, int key) {
    Scales scales{};
    format.load_k_scale(scales, work.place, key);
    Barrier& ready = shared.k_pipeline.acquire(steps).expecting(sizeof(shared.k[0]));
    format.load_k(shared.k[shared.k_pipeline.stage(steps)], work.place, key, ready);
    load_v(ready, scales);
    v_place = work.place, v_key = key;
  }

  // Ends a step.
  __device__ void load_v(Barrier& ready, Scales scales) {
    const int stage = shared.k_pipeline.stage(steps);
    if (steps > 0) format.load_v_scale(scales, v_place, v_key);
    shared.v_pipeline.acquire(steps);
    shared.scales[stage] = scales;
    if (steps++ == 0) return ready.arrive();
    format.load_v(shared.v[stage], v_place, v_key, ready.expecting(sizeof(shared.v[0])));
  }
};

// One warp of a consumer, with its 16 queries.
template <class T, int D, int kConsumers, Extra kExtra, class Format>
struct Consumer {
  static constexpr bool kDropout = kExtra == Extra::dropout, kRules = kExtra >= Extra::relative,
                        kRuns = kExtra != Extra::none;
  static constexpr int kKeys = Format::kKeys;
  using Softmax = OnlineSoftmax<16, Format::kBoost>;
  using Scores = Accumulator<16, kKeys>;

  // Where the warp's rows of O, m and l go.
  struct Destination {
    int64_t o_offset = 0, statistic = 0;
    int rows = 0;
  };

  Shared<Format>& shared;
  const FusedCall& call;
  float scale;
  int consumer, warp_row;
  Turns<kConsumers> turns{consumer};
  unsigned works = 0, steps = 0;
  unsigned late_rises = 0;  // not 0 if m rose at the first keys in one of the last eight Works

  // Of the Work whose last product with V is still to come.
  typename Format::Output o{};
  Operand<16, kKeys * Format::kBytes / 2> p{};
  Softmax softmax{};
  Destination destination{};

  // Of the Work at hand.
  Range unmasked{};      // the keys that all 16 queries see
  bool guessing = true;  // that m will not rise, unless it just has

  __device__ void run() {
    shared.queue.consume(
        [&](const Work<Format>& work) { work.keys.done() ? write_zeros(work) : attend(work); });

    float inverse_l[2];
    const int stage = shared.k_pipeline.stage(steps);
    shared.k_pipeline.wait(steps);
    start_pv(stage);
    finish_softmax(inverse_l);
    await_products<0>(o.sums, p);
    write(o.total(shared.scales[stage]), inverse_l, destination);
  }

  __device__ void attend(const Work<Format>& work) {
    const int query = work.query + warp_row;
    TileWalk<kKeys> keys = work.keys;
    if constexpr (kExtra == Extra::rules) start_bias(work, keys.position);
    shared.q_pipeline.wait(works);
    unmasked = work.scores.columns_of_all(query, 16);
    step<true>(work, query, keys);
#pragma unroll 1
    while (!keys.done()) step<false>(work, query, keys);
    if constexpr (Shared<Format>::kQueryStages > 1) shared.q_pipeline.release(works);
    ++works;
  }

  // Scores the walk's tile of keys and moves on, and adds the tile before it to O. In a Work's first step,
  // that one was the last of the Work before.
  template <bool kFirst>
  __device__ void step(const Work<Format>& work, int query, TileWalk<kKeys>& keys) {
    const int stage = shared.k_pipeline.stage(steps), key = keys.position;
    const auto q = shared.q[shared.q_pipeline.stage(works)].rows(64 * consumer);
    Scores s;
    shared.k_pipeline.wait(steps);
    const typename Format::Scales scales = shared.scales[stage];
    turns.await();
    start_product<typename Format::Element, D * Format::kBytes, false>(s, q, shared.k[stage].rows());
    start_pv(stage);
    turns.pass();

    const CellBits* bits = keys.template bits<kRuns>();
    const PatternBits<16> pattern(kRules ? nullptr : bits, query, key);
    keys.template advance<kRuns>();
    float inverse_l[2] = {}, correction[2] = {};
    if constexpr (kFirst) {
      finish_softmax(inverse_l);
      softmax = {};
      softmax.start_from_sink(work.sink);
    }
    await_products<1>(s);
    shared.k_pipeline.release(steps);
    if (Shared<Format>::kQueryStages == 1 && keys.done()) shared.q_pipeline.release(works);
    float tile_scale = scale * scales.of_scores();
    const bool on_edge = !unmasked.covers(key, kKeys) || (kRules && bits != nullptr);
    if constexpr (kRules) {
      tile_scale = apply_rules(s, work, key, keys, bits);
    } else if constexpr (kRuns) {
      mask(s, work.scores, query, key, on_edge, pattern);
    }
    const bool guess =
        !kFirst && !kDropout && !on_edge && guessing && softmax.may_guess() && (key > 0 || late_rises == 0);
    bool rose = false;
    if (!guess) {
      if (!kRuns) mask(s, work.scores, query, key, on_edge);
      rose = softmax.follow_maximum(s, tile_scale, correction);
    }

    await_products<0>(o.sums, p);
    shared.v_pipeline.release(steps++);
    auto sums = make_p(s, tile_scale, work, key);
    if (guess && !Softmax::guessed_right(sums)) {
      rose = softmax.follow_maximum(s, tile_scale, correction);
      sums = make_p(s, tile_scale, work, key);
    }
    softmax.add(sums);
    guessing = kFirst || !rose;
    if (!kFirst && key == 0) late_rises = late_rises << 4 | rose;
    if constexpr (kFirst) {
      write(o.total(scales), inverse_l, destination);
      o = {};
      destination = destination_of(work);
    } else {
      o.settle(scales, key + kKeys);
      if (rose) o.correct(correction);
    }
  }

  // In the very first step there is no V yet: the product runs on whatever is there, and is written nowhere.
  __device__ void start_pv(int stage) {
    start_product<typename Format::Element, kKeys * Format::kBytes, true>(
        o.sums, p, Format::by_element(shared.v[stage]));
  }

  // Takes the scores by value, since a wrong guess needs them again. Returns the sums for l.
  __device__ auto make_p(Scores s, float tile_scale, const Work<Format>& work, int key) {
    const auto sums = softmax.exponentiate(s, tile_scale);
    if constexpr (kDropout) {
      for_dropped<false>(s, DropoutMask(call.dropout, work.sequence, work.head), work.query + warp_row, key,
                         [](float& x) { x = 0; });
    }
    p = Format::rounded(s);
    pin(p);
    return sums;
  }

  __device__ StagedBias<16, kBiasKeys> bias() const {
    return StagedBias<16, kBiasKeys>(reinterpret_cast<char*>(&shared + 1) + warp_row / 16 * kBiasBytes);
  }
  __device__ void start_bias(const Work<Format>& work, int key) const {
    if (call.rules.bias) bias().start(work.rules.bias, work.scores, work.query + warp_row, key);
  }

  // Returns the scale that the scores then stand under.
  __device__ float apply_rules(Scores& s, const Work<Format>& work, int key, const TileWalk<kKeys>& next,
                               const CellBits* bits) const {
    static_assert(kKeys == kBiasKeys);
    FragmentRules<false, 16, kKeys> rules{s, work.rules, work.scores, work.query + warp_row, key, scale};
    kExtra == Extra::relative ? rules.add_relative_bias() : rules.cap();
    if (kExtra == Extra::rules && call.rules.bias) {
      bias().template add_to<T>(s, 0, rules.scale);
      rules.scale = 1;
      if (!next.done()) start_bias(work, next.position);
    }
    rules.finish(bits);
    return rules.scale;
  }

  __device__ Destination destination_of(const Work<Format>& work) const {
    return {work.o_offset, work.statistic + warp_row, work.rows - warp_row};
  }

  // Stores m and l, and gives what O must be multiplied by.
  __device__ void finish_softmax(float (&factors)[2]) const {
    softmax.finish(call, destination.statistic, destination.rows, kDropout ? call.dropout.keep_scale() : 1,
                   factors);
  }

  __device__ void write(Accumulator<16, D>& sums, const float (&factors)[2], const Destination& to) const {
    sums.scale_rows(factors);
    sums.template rounded<T>().write(static_cast<T*>(call.o.data) + to.o_offset + warp_row * call.o.row,
                                     call.o.row, to.rows, call.o.size);
  }

  __device__ void write_zeros(const Work<Format>& work) const {
    const Destination to = destination_of(work);
    float zeros[2];
    Accumulator<16, D> nothing{};
    Softmax of_no_keys;
    of_no_keys.start_from_sink(work.sink);
    of_no_keys.finish(call, to.statistic, to.rows, 0, zeros);
    write(nothing, zeros, to);
  }
};

template <class T, int D, int kConsumers, Extra kExtra, class Format>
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
  constexpr bool kLargeOutput = sizeof(typename Format::Output) > 256;  // then consumers need every register
  split_roles<kConsumers, kConsumers == 3 ? 32
                          : kLargeOutput  ? 24
                                          : 40>(
      [&](int) {
        if (threadIdx.x == 0) Producer<64 * kConsumers, kExtra, Format>{shared, call, format, schedule}.run();
      },
      [&](int consumer, int warp) {
        Consumer<T, D, kConsumers, kExtra, Format>{shared, call, scale, consumer, 64 * consumer + 16 * warp}
            .run();
      });
}

template <class T, int D, int kConsumers, Extra kExtra, class Format>
void launch_forward(const FusedCall& call, const Format& format) {
  const int64_t kv_bytes = int64_t{2} * Format::kBytes * call.keys * call.dim / call.group();
  const Schedule schedule(call.batch, call.heads, ceil_div(call.queries, 64 * kConsumers), kv_bytes,
                          call.rules.by_query);
  const Grid grid{std::min(schedule.size(), properties().multiprocessors), 128 + 128 * kConsumers,
                  sizeof(Shared<Format>) + (kExtra == Extra::rules ? 4 * kConsumers * kBiasBytes : 0)};
  launch(flash3_forward_kernel<T, D, kConsumers, kExtra, Format>, grid, call, format, schedule,
         float(call.scale));
}

template <class T, int D, int kConsumers, Extra kExtra>
void launch_16_bit(const FusedCall& call) {
  using Format = Format16<T, D, 64 * kConsumers>;
  const Format format{tensor_map(call, call.q, call.query_rows, call.heads, 64 * kConsumers),
                      tensor_map(call, call.k, call.key_rows, call.kv_heads, Format::kKeys),
                      tensor_map(call, call.v, call.key_rows, call.kv_heads, Format::kKeys)};
  launch_forward<T, D, kConsumers, kExtra>(call, format);
}

}  // namespace

void Flash3Forward::cuda() const {
  if (call.batch == 0) return;
  dispatch_flash3(call, [&]<class T, int D, Extra kExtra>() {
    if constexpr ((kExtra == Extra::none || kExtra == Extra::dropout) && D <= 128) {
      if (call.backend == Backend::flash3_fp8)
        return with_fp8_inputs(
            call, [&](const Fp8Inputs& in) { launch_forward<T, D, 2, kExtra>(call, Format8<D>{in}); });
    }
    if constexpr (D == 64 && kExtra == Extra::none) {
      // Exponentials take as long as products here, and a third consumer keeps both units busy. On short
      // sequences its taller tiles waste more than that gains.
      if (call.queries >= (call.causal == Causal::none ? 1024 : 2048))
        return launch_16_bit<T, D, 3, kExtra>(call);
    }
    launch_16_bit<T, D, 2, kExtra>(call);
  });
}

}  // namespace ft::detail
