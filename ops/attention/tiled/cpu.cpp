// Flash attention on the CPU. Tiles are held transposed, [key][query], so that the queries lie across the
// vector lanes and a row's maximum and sum need no horizontal step.
#include "flashtape/ops/attention/tiled/cpu_rows.h"
#include "flashtape/ops/attention/tiled/tiled.h"

namespace ft::detail {
namespace {

using namespace cpu;

constexpr int kKeyTile = 96;       // whole register blocks, and whole dropout groups
constexpr int kMostQueries = 256;  // that share one packing of K and V

// With a pattern or a mask, a tile is a cell.
bool has_cells(const Problem& p) { return p.rules.has_pattern || p.rules.mask; }
int query_tile(const Problem& p) { return has_cells(p) ? kCell : kMostQueries; }
int key_tile(const Problem& p) { return has_cells(p) ? kCell : kKeyTile; }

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
template <class R>
class Worker {
 protected:
  static constexpr int kLanes = kPanel<R>;
  // An odd number of panels, so that a column of a tile spreads over the cache's sets.
  static constexpr int kStride = kMostQueries + kLanes;

  Worker(const FusedCall& call, Carver<R>& carve)
      : call_(call),
        dim_(call.q.size),
        value_dim_(call.v.size),
        scale_(static_cast<R>(call.scale)),
        q_t_(carve(dim_, kStride)),
        k_(carve(key_tile(call), round_up(dim_, kLanes))),
        v_(carve(key_tile(call), round_up(value_dim_, kLanes))),
        keep_t_(carve(has_dropout() ? key_tile(call) : 0, kStride)),
        cap_slope_t_(carve(call.rules.softcap != 0 ? key_tile(call) : 0, kStride)) {}

  HeadRows<R> query_rows(const Strided& x) const {
    return {x, call_.dtype, sequence_.index, sequence_.first_query, head_};
  }
  HeadRows<R> key_rows(const Strided& x) const {
    return {x, call_.dtype, sequence_.index, sequence_.first_key, head_ / call_.group()};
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
    query_ = tile * query_tile(call_);
    queries_ = std::min(query_tile(call_), sequence_.scores.rows - query_);
    if (queries_ > 0) query_rows(call_.q).pack_transposed(q_t_, query_, queries_, scale_);
    return queries_ > 0;
  }

  // Calls body() with each tile of keys that these queries can see in k_ and v_.
  template <class Body>
  void for_each_key_tile(const Body& body) {
    const Range seen = sequence_.scores.columns_of(query_, queries_);
    const auto visit = [&](int key, const CellBits* bits) {
      key_ = key, keys_ = std::min(key_tile(call_), seen.end - key);
      is_masked_ = rules_.is_masked(bits);
      bits_t_ = rules_.has_pattern && bits != nullptr ? bits + 1 : nullptr;
      key_rows(call_.k).pack(k_, key_, keys_);
      key_rows(call_.v).pack(v_, key_, keys_);
      if (has_dropout()) draw_dropout();
      body();
    };
    if (const CellRun* last = call_.rules.by_query.last_run(sequence_.index, head_ / call_.group(), query_)) {
      for (TileWalk<kCell> tile(seen, last); !tile.done(); tile.advance()) visit(tile.position, tile.bits());
    } else {
      for (int key = seen.begin / 16 * 16; key < seen.end; key += kKeyTile) visit(key, nullptr);
    }
  }

  // Puts the masked, scaled scores of the panel from query i in `scores`, and returns the keys of the tile
  // that it can see: no others are computed.
  Range score_panel(Tile<R> scores, int i) const {
    const Range seen = sequence_.scores.columns_of(query_ + i, kLanes);
    Range keys{std::clamp(seen.begin - key_, 0, keys_), 0};
    keys.end = std::clamp(seen.end - key_, keys.begin, keys_);
    uint32_t lanes[kCell];  // for each key, those that the pattern keeps
    if (bits_t_ != nullptr) {
      for (int j = keys.begin; j < keys.end; ++j) lanes[j] = lanes_that_see(j, i);
      while (keys.size() > 0 && lanes[keys.begin] == 0) ++keys.begin;
      while (keys.size() > 0 && lanes[keys.end - 1] == 0) --keys.end;
    }
    const int first = keys.begin;
    multiply(scores.from(first), as_is(k_.from(first)), q_t_.from(0, i), keys.size(), dim_);
    if (call_.rules.any()) apply_rules(scores, i, keys);
    for (int j = keys.begin; bits_t_ != nullptr && j < keys.end; ++j) {
      R* s = scores[j];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane)
        s[lane] = (lanes[j] & 1U << lane) != 0 ? s[lane] : -kInfinity<R>;
    }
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
  const int dim_, value_dim_;
  const R scale_;
  const Tile<R> q_t_, k_, v_, keep_t_, cap_slope_t_;
  Sequence sequence_{};
  HeadRules<R> rules_{};
  // Whether the mask hides part of the tile, and the pattern's transposed bits if that does.
  bool is_masked_ = false;
  const CellBits* bits_t_ = nullptr;
  int head_ = 0, query_ = 0, queries_ = 0, key_ = 0, keys_ = 0;

 private:
  // A bit for each lane of the panel from query i. Each of the key's four words has two in every eight.
  uint32_t lanes_that_see(int j, int i) const {
    uint32_t lanes = 0;
    for (int word = 0; word < 4; ++word) {
      uint32_t pairs = bits_t_->word[j][word] >> CellBits::bit_of(i / 8 * 8) & 0xFF;
      pairs = (pairs | pairs << 12) & 0x000F000F;
      lanes |= ((pairs | pairs << 6) & 0x03030303) << 2 * word;
    }
    return lanes >> i % 8 & ~0U >> (32 - kLanes);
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
      if (rules.relative != nullptr) {
        const R* own = rules.relative + (key - query);
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) s[i] += own[-i];
      }
      for (int i = 0; rules.slope != 0 && i < count; ++i) s[i] += rules.alibi(query + i, key);
      for (int i = 0; is_masked_ && i < count; ++i) s[i] = rules.keeps(query + i, key) ? s[i] : -kInfinity<R>;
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
class ForwardWorker : Worker<R> {
  using Base = Worker<R>;
  using Base::call_, Base::kLanes, Base::queries_, Base::query_, Base::v_, Base::value_dim_;

 public:
  ForwardWorker(const FusedCall& call, Carver<R>& carve)
      : Base(call, carve), p_t_(carve(key_tile(call), kLanes)), o_t_(carve(value_dim_, Base::kStride)) {}

  void run(int sequence, int head, int tile) {
    if (!this->start_queries(sequence, head, tile)) return;
    const int lanes = round_up(queries_, kLanes);
    std::fill_n(m_, lanes, call_.rules.template sink<R>(head));
    std::fill_n(l_, lanes, m_[0] == -kInfinity<R> ? R{0} : R{1});
    for (int d = 0; d < value_dim_; ++d) std::fill_n(o_t_[d], lanes, R{0});
    this->for_each_key_tile([&] {
      for (int i = 0; i < queries_; i += kLanes) {
        const Range keys = this->score_panel(p_t_, i);
        if (keys.size() == 0) continue;
        R correction[kLanes];
        update_softmax(m_ + i, l_ + i, correction, keys);
        this->drop(p_t_, i, keys);
        multiply_add(o_t_.from(0, i), transposed(v_.from(keys.begin)), p_t_.from(keys.begin), value_dim_,
                     keys.size(), correction);
      }
    });
    std::copy_n(m_, queries_, this->statistic(call_.m));
    std::copy_n(l_, queries_, this->statistic(call_.l));
    for (int i = 0; i < lanes; ++i) l_[i] = l_[i] == 0 ? 0 : 1 / l_[i];
    for (int i = 0; i < lanes; i += kLanes) this->scale_panel(o_t_.from(0, i), {l_ + i, 0}, {0, value_dim_});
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
  R m_[kMostQueries]{}, l_[kMostQueries]{};
};

// With delta = sum(dO * O) for each row: dV = P^T dO, dP = dO V^T, dS = P (dP - delta), dQ = scale dS K and
// dK = scale dS^T Q. A worker finishes dQ a tile at a time, and gathers dK and dV for all the keys of its
// head.
template <class R>
class BackwardWorker : Worker<R> {
  using Base = Worker<R>;
  using Base::call_, Base::dim_, Base::k_, Base::key_, Base::keys_, Base::kLanes, Base::kStride,
      Base::value_dim_, Base::queries_, Base::query_, Base::scale_, Base::sequence_, Base::v_;

 public:
  BackwardWorker(const FusedCall& call, Carver<R>& carve)
      : Base(call, carve),
        do_t_(carve(value_dim_, kStride)),
        dq_t_(carve(call.dim, kStride)),
        p_t_(carve(key_tile(call), kStride)),
        ds_t_(carve(key_tile(call), kStride)),
        q_(carve(kMostQueries, k_.stride)),
        do_(carve(kMostQueries, v_.stride)),
        dk_(carve(call.keys, k_.stride)),
        dv_(carve(call.keys, v_.stride)) {}

  // Takes every `parts`-th tile of the queries that read one KV head.
  void run(int sequence, int kv_head, int part, int parts) {
    const BandedMatrix scores = call_.sequence(sequence).scores;
    for (const Tile<R>& sums : {dk_, dv_}) std::fill(sums[0], sums[scores.columns], R{0});
    const int tiles = ceil_div(scores.rows, query_tile(call_));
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
      for (const Tile<R>& sums : {dk_, dv_}) {
        for (int64_t i = 0; i < keys * sums.stride; ++i) sums.data[i] += sums.data[part * spacing + i];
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
      if (this->rules_.drelative) add_diagonals();
    });
    this->query_rows(call_.dq).write(query_, queries_, transposed(dq_t_), scale_);
  }

  void load_statistics() {
    const int lanes = round_up(queries_, kLanes);
    this->query_rows(call_.o).pack_transposed(dq_t_, query_, queries_);  // dq_t_ is not in use yet
    std::fill_n(delta_, lanes, R{0});
    for (int d = 0; d < value_dim_; ++d) {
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
    const int64_t first = call_.first_statistic(sequence_, this->head_) + query_;
    for (int i = 0; call_.rules.dsinks != nullptr && i < queries_; ++i)
      call_.rules.write_sink_gradient(first + i, this->head_, m[i], l[i], delta_[i]);
  }

  // Leaves a panel of P (after dropout) in p_t_ and of dS in ds_t_, and adds to dQ.
  void run_panel(int i) {
    const Tile<R> p = p_t_.from(0, i), ds = ds_t_.from(0, i);
    const Range keys = keys_of_panel_[i / kLanes] = this->score_panel(p, i);
    multiply(ds.from(keys.begin), as_is(v_.from(keys.begin)), do_t_.from(0, i), keys.size(), value_dim_);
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

  // The biases take dS as it is, and q and k take it through the cap.
  void pass_through_rules(int first, Range keys) {
    const Plane dbias = this->rules_.dbias;
    for (int i = first; dbias && i < std::min(first + kLanes, queries_); ++i) {
      for (int j = keys.begin; j < keys.end; ++j) dbias.at<R>(query_ + i, key_ + j) += ds_t_[j][i];
    }
    for (int j = keys.begin; this->rules_.drelative && j < keys.end; ++j) {
      R* sums = diagonals_ + kCell + first - j;
      const R* ds = ds_t_[j] + first;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += ds[lane];
    }
    if (this->rules_.softcap != 0)
      this->scale_panel(ds_t_.from(0, first), this->cap_slope_t_.from(0, first), keys);
  }

  void add_diagonals() {
    for (int n = 0; n < kCell + kMostQueries; ++n)
      this->rules_.drelative.add(key_ - query_ + kCell - n, std::exchange(diagonals_[n], 0));
  }

  // A few keys at a time, over only the queries that see them.
  void add_key_gradients() {
    constexpr int kKeys = 24;
    for (int j = 0; j < keys_; j += kKeys) {
      const int rows = std::min(kKeys, keys_ - j);
      const Range seeing = sequence_.scores.transposed().columns_of(key_ + j, rows);
      int i = std::clamp(seeing.begin - query_, 0, queries_),
          end = std::clamp(seeing.end - query_, i, queries_);
      const auto misses = [&](int query) {
        const Range keys = keys_of_panel_[query / kLanes];
        return keys.size() == 0 || keys.end <= j || j + rows <= keys.begin;
      };
      while (i < end && misses(i)) i = std::min(end, round_up(i + 1, kLanes));
      while (i < end && misses(end - 1)) end = std::max(i, (end - 1) / kLanes * kLanes);
      const int depth = end - i;
      for (int d = 0; depth > 0 && d < value_dim_; d += kLanes) {
        multiply_add(dv_.from(key_ + j, d), as_is(p_t_.from(j, i)), do_.from(i, d), rows, depth);
      }
      for (int d = 0; depth > 0 && d < dim_; d += kLanes) {
        multiply_add(dk_.from(key_ + j, d), as_is(ds_t_.from(j, i)), q_.from(i, d), rows, depth);
      }
    }
  }

  const Tile<R> do_t_, dq_t_, p_t_, ds_t_, q_, do_, dk_, dv_;
  R m_[kMostQueries]{}, inverse_l_[kMostQueries]{}, delta_[kMostQueries]{};
  // Of the tile: the keys that each panel sees, and the sums of dS along its diagonals, by kCell + i - j.
  Range keys_of_panel_[kMostQueries / kLanes]{};
  R diagonals_[kCell + kMostQueries]{};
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
      1, std::min<int64_t>(thread_count() / heads, ceil_div(call.queries, query_tile(call)))));
}

}  // namespace

// Last tiles first: under a causal mask they are the longest.
void TiledForward::cpu() const {
  const int tiles = ceil_div(call.queries, query_tile(call));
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
