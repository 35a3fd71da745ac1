// Flash attention on the CPU. Tiles are held transposed, [key][query], so that the queries lie across the
// vector lanes and a row's maximum and sum need no horizontal step.
#include "flashtape/ops/attention/tiled/cpu_rows.h"
#include "flashtape/ops/attention/tiled/tiled.h"

namespace ft::detail {
namespace {

using namespace cpu;

constexpr int kKeyTile = 96;  // whole register blocks, and whole dropout groups
// How many queries share one packing of K and V. Backward holds more for each.
constexpr int kForwardQueries = 256, kBackwardQueries = 256;

// Hands out the tiles of one thread's workspace; with no memory, it only counts.
template <class R>
struct Carver {
  R* memory = nullptr;
  int64_t used = 0;

  Tile<R> operator()(int64_t rows, int64_t stride) {
    const int64_t at = std::exchange(used, used + rows * stride);
    return {memory == nullptr ? nullptr : memory + at, stride};
  }
};

// What forward and backward share: one tile of queries meeting one tile of keys, a panel of queries at a
// time.
template <class R, int kQueryTile>
class Worker {
 protected:
  static constexpr int kLanes = kPanel<R>;
  // An odd number of panels, so that a column of a tile spreads over the cache's sets.
  static constexpr int kStride = kQueryTile + kLanes;

  Worker(const FusedCall& call, Carver<R>& carve)
      : call_(call),
        dim_(call.dim),
        padded_dim_(round_up(call.dim, kLanes)),
        scale_(static_cast<R>(call.scale)),
        q_t_(carve(dim_, kStride)),
        k_(carve(kKeyTile, padded_dim_)),
        v_(carve(kKeyTile, padded_dim_)),
        keep_t_(carve(has_dropout() ? kKeyTile : 0, kStride)),
        cap_slope_t_(carve(call.rules.softcap != 0 ? kKeyTile : 0, kStride)) {}

  HeadRows<R> query_rows(const Strided& x) const {
    return {x, call_.dtype, sequence_.index, sequence_.first_query, head_, dim_};
  }
  HeadRows<R> key_rows(const Strided& x) const {
    return {x, call_.dtype, sequence_.index, sequence_.first_key, head_ / call_.group(), dim_};
  }
  R* statistic(void* array) const {
    return static_cast<R*>(array) + call_.first_statistic(sequence_, head_) + query_;
  }
  bool has_dropout() const { return call_.dropout.threshold > 0; }

  // False if the sequence has no such tile.
  bool start_queries(int sequence, int head, int tile) {
    sequence_ = call_.sequence(sequence);
    head_ = head;
    rules_ = call_.rules.of<R>(sequence, head, sequence_.diagonal);
    query_ = tile * kQueryTile;
    queries_ = std::min(kQueryTile, sequence_.scores.rows - query_);
    if (queries_ > 0) query_rows(call_.q).pack_transposed(q_t_, query_, queries_, scale_);
    return queries_ > 0;
  }

  // Calls body() with each tile of keys that these queries can see in k_ and v_.
  template <class Body>
  void for_each_key_tile(const Body& body) {
    const Range seen = sequence_.scores.columns_of(query_, queries_);
    for (key_ = seen.begin / 16 * 16; key_ < seen.end; key_ += kKeyTile) {
      keys_ = std::min(kKeyTile, seen.end - key_);
      if (rules_.mask) mask_state_ = scan_mask();
      if ((mask_state_ & kKeepsSome) == 0) continue;
      key_rows(call_.k).pack(k_, key_, keys_);
      key_rows(call_.v).pack(v_, key_, keys_);
      if (has_dropout()) draw_dropout();
      body();
    }
  }

  // Puts the masked, scaled scores of the panel from query i in `scores`, and returns the keys of the tile
  // that it can see: no others are computed.
  Range score_panel(Tile<R> scores, int i) const {
    const Range seen = sequence_.scores.columns_of(query_ + i, kLanes);
    const int first = std::clamp(seen.begin - key_, 0, keys_);
    const Range keys{first, std::clamp(seen.end - key_, first, keys_)};
    multiply(scores.from(first), as_is(k_.from(first)), q_t_.from(0, i), keys.size(), dim_);
    if (call_.rules.any()) apply_rules(scores, i, keys);
    const int query = query_ + i;
    const Range unmasked = sequence_.scores.columns_of_all(query, kLanes);
    if (unmasked.covers(key_ + first, keys.size())) return keys;
    for (int j = keys.begin; j < keys.end; ++j) {
      if (unmasked.contains(key_ + j)) continue;
      const Range kept = sequence_.scores.transposed().columns_of(key_ + j);
      R* s = scores[j];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane)
        s[lane] = kept.contains(query + lane) ? s[lane] : -kInfinity<R>;
    }
    return keys;
  }

  static void scale_panel(Tile<R> panel, Tile<R> factors, Range keys) {
    for (int j = keys.begin; j < keys.end; ++j) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) panel[j][lane] *= factors[j][lane];
    }
  }
  void drop(Tile<R> panel, int i, Range keys) const {
    if (has_dropout()) scale_panel(panel, keep_t_.from(0, i), keys);
  }

  const FusedCall& call_;
  const int dim_, padded_dim_;
  const R scale_;
  const Tile<R> q_t_, k_, v_, keep_t_, cap_slope_t_;
  Sequence sequence_{};
  HeadRules<R> rules_{};
  int mask_state_ = kKeepsSome;  // of the tile
  int head_ = 0, query_ = 0, queries_ = 0, key_ = 0, keys_ = 0;

 private:
  int scan_mask() const {
    int state = 0;
    for (int i = 0; i < (rules_.mask.query == 0 ? 1 : queries_) && state != (kKeepsSome | kHidesSome); ++i) {
      for (int j = key_; j < key_ + keys_; ++j)
        state |= rules_.keeps(query_ + i, j) ? kKeepsSome : kHidesSome;
    }
    return state;
  }

  // One pass for each rule, over the queries of the panel that exist.
  void apply_rules(Tile<R> scores, int first, Range keys) const {
    const HeadRules<R> rules = rules_;
    const int count = std::min(kLanes, queries_ - first), query = query_ + first;
    for (int j = keys.begin; j < keys.end; ++j) {
      R* __restrict s = scores[j];
      const int key = key_ + j;
      if (rules.softcap != 0) {
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) {
          const R ratio = rules.cap_ratio(s[i]);
          s[i] = rules.softcap * ratio;
          cap_slope_t_[j][first + i] = rules.cap_slope(ratio);
        }
      }
      for (int i = 0; rules.bias && i < count; ++i) s[i] += rules.bias_at(query + i, key);
      for (int i = 0; rules.slope != 0 && i < count; ++i) s[i] += rules.alibi(query + i, key);
      for (int i = 0; (mask_state_ & kHidesSome) != 0 && i < count; ++i)
        s[i] = rules.keeps(query + i, key) ? s[i] : -kInfinity<R>;
    }
  }

  void draw_dropout() const {
    const DropoutMask mask(call_.dropout, sequence_.index, head_);
    const R factors[2] = {call_.dropout.keep_scale<R>(), 0};
    const auto set = [&](int i, int j, bool dropped) {
      keep_t_[j - key_][i - query_] = factors[dropped ? 1 : 0];
    };
    for (int j = key_ / 4; j < round_up(key_ + keys_, 16) / 4; ++j) {
      for (int i = query_ / 4; i < round_up(query_ + queries_, std::max(kLanes, 16)) / 4; ++i)
        mask.each(i, j, set);
    }
  }
};

template <class R>
class ForwardWorker : Worker<R, kForwardQueries> {
  using Base = Worker<R, kForwardQueries>;
  using Base::call_, Base::dim_, Base::kLanes, Base::queries_, Base::query_, Base::v_;

 public:
  ForwardWorker(const FusedCall& call, Carver<R>& carve)
      : Base(call, carve), p_t_(carve(kKeyTile, kLanes)), o_t_(carve(dim_, Base::kStride)) {}

  void run(int sequence, int head, int tile) {
    if (!this->start_queries(sequence, head, tile)) return;
    const int lanes = round_up(queries_, kLanes);
    std::fill_n(m_, lanes, -kInfinity<R>);
    std::fill_n(l_, lanes, R{0});
    for (int d = 0; d < dim_; ++d) std::fill_n(o_t_[d], lanes, R{0});
    this->for_each_key_tile([&] {
      for (int i = 0; i < queries_; i += kLanes) {
        const Range keys = this->score_panel(p_t_, i);
        if (keys.size() == 0) continue;
        R correction[kLanes];
        update_softmax(m_ + i, l_ + i, correction, keys);
        this->drop(p_t_, i, keys);
        multiply_add(o_t_.from(0, i), transposed(v_.from(keys.begin)), p_t_.from(keys.begin), dim_,
                     keys.size(), correction);
      }
    });
    std::copy_n(m_, queries_, this->statistic(call_.m));
    std::copy_n(l_, queries_, this->statistic(call_.l));
    for (int i = 0; i < lanes; ++i) l_[i] = l_[i] == 0 ? 0 : 1 / l_[i];
    for (int i = 0; i < lanes; i += kLanes) this->scale_panel(o_t_.from(0, i), {l_ + i, 0}, {0, dim_});
    this->query_rows(call_.o).write(query_, queries_, transposed(o_t_));
  }

 private:
  // Online softmax: turns scores into exp(score - m) for the maximum so far, and finds the correction to what
  // l and o gathered under the last maximum.
  [[gnu::noinline]] void update_softmax(R* __restrict m, R* __restrict l, R* __restrict correction,
                                        Range keys) const {
    R* __restrict const scores = p_t_.data;
    R most[kLanes], base[kLanes], sum[kLanes] = {};
    std::copy_n(m, kLanes, most);
    for (int j = keys.begin; j < keys.end; ++j) {
      for_lanes([&, s = scores + j * kLanes](int x) { most[x] = math::max(s[x], most[x]); });
    }
    for_lanes([&](int x) {
      base[x] = most[x] == -kInfinity<R> ? 0 : most[x];
      correction[x] = math::exp(m[x] - base[x]);
      m[x] = most[x];
    });
    for (int j = keys.begin; j < keys.end; ++j) {
      for_lanes([&, s = scores + j * kLanes](int x) { sum[x] += s[x] = math::exp(s[x] - base[x]); });
    }
    for_lanes([&](int x) { l[x] = l[x] * correction[x] + sum[x]; });
  }

  template <class F>
  [[gnu::always_inline]] static void for_lanes(F f) {
#pragma omp simd
    for (int x = 0; x < kLanes; ++x) f(x);
  }

  const Tile<R> p_t_, o_t_;  // P has one panel, which stays in the first-level cache
  R m_[kForwardQueries]{}, l_[kForwardQueries]{};
};

// With delta = sum(dO * O) for each row: dV = P^T dO, dP = dO V^T, dS = P (dP - delta), dQ = scale dS K and
// dK = scale dS^T Q. A worker finishes dQ a tile at a time, and gathers dK and dV for all the keys of its
// head.
template <class R>
class BackwardWorker : Worker<R, kBackwardQueries> {
  using Base = Worker<R, kBackwardQueries>;
  using Base::call_, Base::dim_, Base::k_, Base::key_, Base::keys_, Base::kLanes, Base::kStride,
      Base::padded_dim_, Base::queries_, Base::query_, Base::scale_, Base::sequence_, Base::v_;

 public:
  BackwardWorker(const FusedCall& call, Carver<R>& carve)
      : Base(call, carve),
        do_t_(carve(dim_, kStride)),
        dq_t_(carve(dim_, kStride)),
        p_t_(carve(kKeyTile, kStride)),
        ds_t_(carve(kKeyTile, kStride)),
        q_(carve(kBackwardQueries, padded_dim_)),
        do_(carve(kBackwardQueries, padded_dim_)),
        dk_(carve(call.keys, padded_dim_)),
        dv_(carve(call.keys, padded_dim_)) {}

  // Takes every `parts`-th tile of the queries that read one KV head.
  void run(int sequence, int kv_head, int part, int parts) {
    const BandedMatrix scores = call_.sequence(sequence).scores;
    for (const Tile<R>& sums : {dk_, dv_}) std::fill(sums[0], sums[scores.columns], R{0});
    const int tiles = ceil_div(scores.rows, kBackwardQueries);
    for (int head = kv_head * call_.group(); head < (kv_head + 1) * call_.group(); ++head) {
      for (int tile = part; tile < tiles; tile += parts) {
        this->start_queries(sequence, head, tile);
        run_queries();
      }
    }
  }

  // Writes dK and dV: the sums of `parts` workers, from this one on, whose memories are `spacing` apart.
  void finish(int sequence, int kv_head, int parts, int64_t spacing) {
    sequence_ = call_.sequence(sequence);
    this->head_ = kv_head * call_.group();
    const int keys = sequence_.scores.columns;
    for (int part = 1; part < parts; ++part) {
      for (R* sums : {dk_.data, dv_.data}) {
        for (int64_t i = 0; i < int64_t{keys} * padded_dim_; ++i) sums[i] += sums[part * spacing + i];
      }
    }
    this->key_rows(call_.dk).write(0, keys, as_is(dk_), scale_);
    this->key_rows(call_.dv).write(0, keys, as_is(dv_));
  }

 private:
  void run_queries() {
    this->query_rows(call_.q).pack(q_, query_, queries_);
    this->query_rows(call_.d_o).pack(do_, query_, queries_);
    this->query_rows(call_.d_o).pack_transposed(do_t_, query_, queries_);
    load_statistics();
    for (int d = 0; d < dim_; ++d) std::fill_n(dq_t_[d], round_up(queries_, kLanes), R{0});
    this->for_each_key_tile([&] {
      for (int i = 0; i < queries_; i += kLanes) run_panel(i);
      add_key_gradients();
    });
    this->query_rows(call_.dq).write(query_, queries_, transposed(dq_t_), scale_);
  }

  void load_statistics() {
    const int lanes = round_up(queries_, kLanes);
    this->query_rows(call_.o).pack_transposed(dq_t_, query_, queries_);  // dq_t_ is not in use yet
    std::fill_n(delta_, lanes, R{0});
    for (int d = 0; d < dim_; ++d) {
#pragma omp simd
      for (int i = 0; i < lanes; ++i) delta_[i] += dq_t_[d][i] * do_t_[d][i];
    }
    const R* m = this->statistic(call_.m);
    const R* l = this->statistic(call_.l);
    for (int i = 0; i < lanes; ++i) {
      const bool empty = i >= queries_ || l[i] == 0;
      m_[i] = empty ? 0 : m[i];
      inverse_l_[i] = empty ? 0 : 1 / l[i];
    }
  }

  // Leaves a panel of P (after dropout) in p_t_ and of dS in ds_t_, and adds to dQ.
  void run_panel(int i) {
    const Tile<R> p = p_t_.from(0, i), ds = ds_t_.from(0, i);
    const Range keys = this->score_panel(p, i);
    multiply(ds.from(keys.begin), as_is(v_.from(keys.begin)), do_t_.from(0, i), keys.size(), dim_);
    this->drop(ds, i, keys);
    for (int j = keys.begin; j < keys.end; ++j) to_gradients(p[j], ds[j], i);
    if (call_.rules.any()) pass_through_rules(i, keys);
    for (const Range unseen : {Range{0, keys.begin}, Range{keys.end, keys_}}) {
      for (int j = unseen.begin; j < unseen.end; ++j) {
        for (R* row : {p[j], ds[j]}) std::fill_n(row, kLanes, R{0});
      }
    }
    this->drop(p, i, keys);
    multiply_add(dq_t_.from(0, i), transposed(k_.from(keys.begin)), ds.from(keys.begin), dim_, keys.size());
  }

  // Turns one key's scores into P, and its dP into dS.
  void to_gradients(R* __restrict p, R* __restrict ds, int64_t i) const {
    const R *m = m_ + i, *inverse_l = inverse_l_ + i, *delta = delta_ + i;
#pragma omp simd
    for (int x = 0; x < kLanes; ++x) {
      p[x] = math::exp(p[x] - m[x]) * inverse_l[x];
      ds[x] = p[x] >= 1 ? 0 : p[x] * (ds[x] - delta[x]);  // a row's only key: what is left would be rounding
    }
  }

  // The bias takes dS as it is, and q and k take it through the cap.
  void pass_through_rules(int first, Range keys) const {
    const Plane dbias = this->rules_.dbias;
    for (int i = first; dbias && i < std::min(first + kLanes, queries_); ++i) {
      for (int j = keys.begin; j < keys.end; ++j) dbias.at<R>(query_ + i, key_ + j) += ds_t_[j][i];
    }
    if (this->rules_.softcap != 0)
      this->scale_panel(ds_t_.from(0, first), this->cap_slope_t_.from(0, first), keys);
  }

  // A few keys at a time, over only the queries that see them.
  void add_key_gradients() {
    constexpr int kKeys = 24;
    for (int j = 0; j < keys_; j += kKeys) {
      const int rows = std::min(kKeys, keys_ - j);
      const Range seeing = sequence_.scores.transposed().columns_of(key_ + j, rows);
      const int i = std::clamp(seeing.begin - query_, 0, queries_);
      const int depth = std::clamp(seeing.end - query_, i, queries_) - i;
      for (int d = 0; d < padded_dim_; d += kLanes) {
        multiply_add(dv_.from(key_ + j, d), as_is(p_t_.from(j, i)), do_.from(i, d), rows, depth);
      }
      for (int d = 0; d < padded_dim_; d += kLanes) {
        multiply_add(dk_.from(key_ + j, d), as_is(ds_t_.from(j, i)), q_.from(i, d), rows, depth);
      }
    }
  }

  const Tile<R> do_t_, dq_t_, p_t_, ds_t_, q_, do_, dk_, dv_;
  R m_[kBackwardQueries]{}, inverse_l_[kBackwardQueries]{}, delta_[kBackwardQueries]{};
};

// Calls f<R>() with the type that the call's arithmetic is done in.
template <class F>
void dispatch_real(const FusedCall& call, const F& f) {
  call.dtype == DType::f64 ? f.template operator()<double>() : f.template operator()<float>();
}

// [slots, what one worker needs].
template <template <class> class AnyWorker>
Tensor workspace_for(const FusedCall& call, int64_t slots) {
  int64_t size = 0;
  dispatch_real(call, [&]<class R>() {
    Carver<R> counter;
    const AnyWorker<R> worker(call, counter);
    size = counter.used;
  });
  return Tensor::empty({slots, size}, accumulator_of(call.dtype));
}

// Calls body(worker, task) for each task, on any thread. A worker uses its thread's slot of the workspace,
// or slot `task * pinned` if that is given.
template <template <class> class AnyWorker, class Body>
void run_tasks(const FusedCall& call, const Tensor& workspace, int64_t tasks, int pinned, const Body& body) {
  dispatch_real(call, [&]<class R>() {
    R* memory = workspace.mutable_data<R>();
    parallel_tasks(tasks, [&](int64_t task, int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      Carver<R> carve{memory + (pinned > 0 ? task * pinned : thread) * workspace.dim(1)};
      AnyWorker<R> worker(call, carve);
      body(worker, task);
    });
  });
}

// With fewer heads than threads, several workers share a head, each with a dK and dV of its own. They cannot
// share a row of a bias's gradient.
int parts_of_a_head(const FusedCall& call, int64_t heads) {
  if (call.rules.dbias && call.rules.dbias.first.query == 0) return 1;
  return static_cast<int>(std::max<int64_t>(
      1, std::min<int64_t>(thread_count() / heads, ceil_div(call.queries, kBackwardQueries))));
}

}  // namespace

// Last tiles first: under a causal mask they are the longest.
void TiledForward::cpu() const {
  const int tiles = ceil_div(call.queries, kForwardQueries);
  run_tasks<ForwardWorker>(
      call, workspace, int64_t{call.batch} * call.heads * tiles, 0, [&](auto& worker, int64_t task) {
        const int64_t head = task / tiles;
        worker.run(static_cast<int>(head / call.heads), static_cast<int>(head % call.heads),
                   tiles - 1 - static_cast<int>(task % tiles));
      });
}

void TiledBackward::cpu() const {
  for_each_round(call, /*in_order=*/true, [&](const Round& round) {
    const int64_t heads = int64_t{round.sequences} * round.heads;
    const int parts = parts_of_a_head(call, heads);
    const auto sequence = [&](int64_t head) {
      return round.first_sequence + static_cast<int>(head / round.heads);
    };
    const auto kv_head = [&](int64_t head) {
      return round.first_head + static_cast<int>(head % round.heads);
    };
    const auto finish = [&](auto& worker, int64_t head) {
      worker.finish(sequence(head), kv_head(head), parts, workspace.dim(1));
    };
    run_tasks<BackwardWorker>(
        call, workspace, heads * parts, parts > 1 ? 1 : 0, [&](auto& worker, int64_t task) {
          worker.run(sequence(task / parts), kv_head(task / parts), static_cast<int>(task % parts), parts);
          if (parts == 1) finish(worker, task);
        });
    if (parts > 1) run_tasks<BackwardWorker>(call, workspace, heads, parts, finish);
  });
}

void tiled_forward(const FusedCall& call) {
  const bool on_cpu = call.device == Device::cpu;
  run(call.device,
      TiledForward{call, on_cpu ? workspace_for<ForwardWorker>(call, thread_count()) : Tensor()});
}

void tiled_backward(const FusedCall& call) {
  run(call.device, TiledBackward{call, call.device == Device::cpu
                                           ? workspace_for<BackwardWorker>(call, thread_count())
                                           : Tensor::empty({call.statistics(), 4}, DType::f32, call.device)});
}

}  // namespace ft::detail
