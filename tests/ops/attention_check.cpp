#include "ops/attention_check.h"

#include <numeric>

namespace test {
namespace {

using Values = std::vector<double>;

// Where each sequence starts among the rows of a tensor.
std::vector<int64_t> starts_of(const Tensor& x, const std::optional<Sequences>& packed) {
  if (packed) return {packed->offsets().begin(), packed->offsets().end()};
  std::vector<int64_t> starts;
  for (int64_t b = 0; b <= x.dim(0); ++b) starts.push_back(b * x.dim(1));
  return starts;
}

bool sees(const AttentionOptions& options, int64_t s, int64_t i, int64_t j, int64_t diagonal) {
  if (const Pattern& x = options.pattern; x.defined() && !x.sees(int(i), int(j), int(s % x.sequences())))
    return false;
  if (options.causal == Causal::top_left && j > i) return false;
  if (options.causal == Causal::bottom_right && j > i + diagonal) return false;
  if (options.window.left >= 0 && j < i + diagonal - options.window.left) return false;
  return options.window.right < 0 || j <= i + diagonal + options.window.right;
}

std::array<Var, 3> learnable(const AttentionOptions& options) {
  return {options.bias, options.relative_bias, options.sinks};
}

// A mask or a bias, read by [B, Hq, Tq, Tk].
struct Table {
  explicit Table(const Tensor& x)
      : shape(x.shape()), values(x.defined() ? x.to_vector<double>() : Values()) {}

  size_t index(const std::array<int64_t, 4>& at) const {
    size_t result = 0;
    for (int d = 0; d < shape.rank(); ++d)
      result = result * shape[d] + (shape[d] == 1 ? 0 : at[4 - shape.rank() + d]);
    return result;
  }
  double get(const std::array<int64_t, 4>& at, double otherwise) const {
    return values.empty() ? otherwise : values[index(at)];
  }

  Shape shape;
  Values values;
};

// Attention by its definition.
class Reference {
 public:
  Reference(const AttentionInputs& in, const AttentionOptions& options)
      : options_(options),
        heads_(in.q.dim(-2)),
        kv_heads_(in.k.dim(-2)),
        dim_(in.q.dim(-1)),
        value_dim_(in.v.dim(-1)),
        longest_keys_(options.key_sequences ? options.key_sequences->longest() : in.k.dim(1)),
        mask_keys_(in.k.dim(-3)),
        q_(in.q.to_vector<double>()),
        k_(in.k.to_vector<double>()),
        v_(in.v.to_vector<double>()),
        do_(in.d_o.to_vector<double>()),
        mask_(options.mask),
        bias_(options.bias.value()),
        slopes_(options.alibi_slopes),
        relative_(options.relative_bias.value()),
        sinks_(options.sinks.value()),
        kept_(options.dropout > 0 ? dropout_mask(in, options) : std::vector<bool>()) {
    results = {Values(do_.size()), Values(q_.size()), Values(k_.size()), Values(v_.size())};
    for (const Table* table : {&bias_, &relative_, &sinks_}) results.emplace_back(table->values.size());
    squares_.fill(Values(heads_));
    is_seen.resize(k_.size() / dim_);
    log_sums.resize(q_.size() / dim_);
    const auto queries = starts_of(in.q, options.query_sequences);
    const auto keys = starts_of(in.k, options.key_sequences);
    for (size_t s = 0; s + 1 < queries.size(); ++s) {
      for (int64_t h = 0; h < heads_; ++h)
        run_head(static_cast<int64_t>(s), queries[s], queries[s + 1] - queries[s], keys[s],
                 keys[s + 1] - keys[s], h);
    }
  }

  // What rounding errors in a result are measured by: its largest magnitude. Where the terms of its sums
  // cancel, as in a row that sees one key, it is the size of one term instead, up to 1. The gradient of a
  // sink, and of an end of a relative bias with a centre, is one sum over whole rows, whose terms cancel too.
  // Those count with the root of their terms' squares.
  double size_of_result(size_t result) const {
    const auto typical = [](const Values& x) {
      return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) /
                       static_cast<double>(std::max<size_t>(1, x.size())));
    };
    const double ds = largest_probability_ * typical(do_) * typical(v_) * std::sqrt(value_dim_);
    const double through_scores = ds * std::abs(score_scale_);
    const std::array terms{largest_probability_ * typical(v_),
                           through_scores * typical(k_),
                           through_scores * typical(q_),
                           largest_probability_ * typical(do_),
                           ds,
                           ds,
                           ds};
    return std::max({scale_of(results[result]), std::min(1.0, terms[result]),
                     result >= 5 ? std::sqrt(scale_of(squares_[result - 5])) : 0});
  }

  std::vector<Values> results;  // o, dq, dk, dv, and the gradients of learnable()
  Values log_sums;              // [row, head]
  std::vector<bool> is_seen;    // [row, KV head]

 private:
  static double dot(const double* a, const double* b, int64_t size) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t d = 0; d < size; ++d) total += a[d] * b[d];
    return total;
  }

  static void add(double* to, double weight, const double* from, int64_t size) {
    for (int64_t d = 0; weight != 0 && d < size; ++d) to[d] += weight * from[d];
  }

  // `distance` is from the query's own position to the key.
  size_t relative_index(int64_t h, int64_t distance) const {
    const int64_t entry = distance + options_.relative_centre.value_or(longest_keys_ - 1);
    return relative_.index({0, 0, h, std::clamp<int64_t>(entry, 0, relative_.shape[1] - 1)});
  }

  bool is_beyond_table(int64_t distance) const {
    const std::optional<int64_t> centre = options_.relative_centre;
    return centre && (distance + *centre <= 0 || distance + *centre >= relative_.shape[1] - 1);
  }

  void run_head(int64_t s, int64_t first_query, int64_t queries, int64_t first_key, int64_t keys, int64_t h) {
    const double scale = score_scale_;
    const double keep_scale = 1 / (1 - std::round(options_.dropout * 256) / 256);
    const double sink = sinks_.get({0, 0, 0, h}, -INFINITY);
    const auto row = [&](int64_t i) { return (first_query + i) * heads_ + h; };
    const auto key = [&](int64_t j) { return (first_key + j) * kv_heads_ + h / (heads_ / kv_heads_); };
    std::vector<Values> p(queries, Values(keys)), ds = p, through_cap = p, kept = p;
    Values dsinks(queries), end_squares(queries), sink_squares(queries);
#pragma omp parallel for if (queries * keys > 1000)
    for (int64_t i = 0; i < queries; ++i) {
      const int64_t at = row(i) * dim_, out = row(i) * value_dim_;
      double most = sink, delta = 0;
      for (int64_t j = 0; j < keys; ++j) {
        p[i][j] = -INFINITY;
        if (!sees(options_, s, i, j, keys - queries) || mask_.get({s, h, i, j}, 1) == 0) continue;
        kept[i][j] = 1;
        const double x = scale * dot(&q_[at], &k_[key(j) * dim_], dim_), cap = options_.softcap;
        const int64_t distance = j - (i + keys - queries);
        through_cap[i][j] = cap == 0 ? scale : scale / std::pow(std::cosh(x / cap), 2);
        p[i][j] = (cap == 0 ? x : cap * std::tanh(x / cap)) + bias_.get({s, h, i, j}, 0) -
                  slopes_.get({0, 0, s, h}, 0) * static_cast<double>(std::abs(distance));
        if (!relative_.values.empty()) p[i][j] += relative_.values[relative_index(h, distance)];
        most = std::max(most, p[i][j]);
      }
      double total = most == -INFINITY ? 0 : std::exp(sink - most);
      for (double& x : p[i]) total += x = most == -INFINITY ? 0 : std::exp(x - most);
      const double p_sink = total > 0 ? std::exp(sink - most) / total : 0;
      log_sums[row(i)] = most + std::log(total);
      const auto factor = [&](int64_t j) {
        return kept_.empty() || kept_[row(i) * mask_keys_ + j] ? keep_scale : 0;
      };
      for (int64_t j = 0; j < keys && total > 0; ++j) {
        p[i][j] /= total;
        ds[i][j] = factor(j) * dot(&do_[out], &v_[key(j) * value_dim_], value_dim_);
        delta += p[i][j] * ds[i][j];
        if (is_beyond_table(j - (i + keys - queries))) end_squares[i] += std::pow(p[i][j] * ds[i][j], 2);
        sink_squares[i] += std::pow(p_sink * p[i][j] * ds[i][j], 2);
      }
      dsinks[i] = -p_sink * delta;
      for (int64_t j = 0; j < keys; ++j) {
        ds[i][j] = p[i][j] * (ds[i][j] - delta);
        p[i][j] *= factor(j);
        add(&results[0][out], p[i][j], &v_[key(j) * value_dim_], value_dim_);
        add(&results[1][at], ds[i][j] * through_cap[i][j], &k_[key(j) * dim_], dim_);
      }
    }
#pragma omp parallel for if (queries * keys > 1000)
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t i = 0; i < queries; ++i) {
        add(&results[2][key(j) * dim_], ds[i][j] * through_cap[i][j], &q_[row(i) * dim_], dim_);
        add(&results[3][key(j) * value_dim_], p[i][j], &do_[row(i) * value_dim_], value_dim_);
      }
    }
    for (int64_t i = 0; i < queries; ++i) {
      squares_[0][h] += end_squares[i], squares_[1][h] += sink_squares[i];
      if (!results[6].empty()) results[6][h] += dsinks[i];
      for (int64_t j = 0; j < keys; ++j) {
        if (kept[i][j] == 0) continue;
        is_seen[key(j)] = true;
        largest_probability_ = std::max(largest_probability_, p[i][j]);
        if (!results[4].empty()) results[4][bias_.index({s, h, i, j})] += ds[i][j];
        if (!results[5].empty()) results[5][relative_index(h, j - (i + keys - queries))] += ds[i][j];
      }
    }
  }

  const AttentionOptions& options_;
  int64_t heads_, kv_heads_, dim_, value_dim_, longest_keys_, mask_keys_;
  Values q_, k_, v_, do_;
  Table mask_, bias_, slopes_, relative_, sinks_;
  std::vector<bool> kept_;
  std::array<Values, 2> squares_;  // for each head: of the relative bias's ends, and of the sink
  double score_scale_ =
      options_.scale.value_or(1 / std::sqrt(dim_));  // options_ is gone after the constructor
  double largest_probability_ = 0;
};

void check_statistics(const AttentionInputs& in, const AttentionOptions& options, const Values& expected) {
  const AttentionState state = attention_forward(in.q, in.k, in.v, options);
  Values found = state.m.transpose(-1, -2).to_vector<double>();
  const Values l = state.l.transpose(-1, -2).to_vector<double>();
  for (size_t i = 0; i < l.size(); ++i) found[i] += std::log(l[i]);
  double largest = 1;
  for (const double x : expected) largest = x == -INFINITY ? largest : std::max(largest, std::abs(x));
  CHECK(largest_difference(found, expected) <=
        1e-5 * largest + (options.backend == Backend::tiled
                              ? 0
                              : 0x1p-10 * options.softcap));  // the tensor-core kernels' tanh has 11 bits
}

// The unfused op's errors, and with them the rule.
class Yardstick {
 public:
  Yardstick(const AttentionInputs& in, AttentionOptions options)
      : reference(in, options), dtype_(in.q.dtype()) {
    for (size_t i = 4; const Var& x : learnable(options)) {
      if (x.requires_grad()) kinds_.push_back(i);
      ++i;
    }
    options.backend = Backend::unfused;
    for (const Tensor& x : run_attention(in, options)) {
      unfused_.push_back(error_of(x, unfused_.size()));
      // It must itself be right. A bias that all keys share has a gradient of 0, which leaves the rounding of
      // a whole sum with no magnitude to measure it by.
      const bool cancels = kinds_[unfused_.size() - 1] == 4 && (x.rank() == 0 || x.dim(-1) == 1);
      CHECK(unfused_.back() <= (cancels ? 32 : 8) * floor(unfused_.size() - 1));
    }
  }

  void check(const std::vector<Tensor>& results) const {
    REQUIRE(results.size() == unfused_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      INFO(std::string(std::array{"o", "dq", "dk", "dv", "dbias", "drelative_bias", "dsinks"}[kinds_[i]]));
      CHECK(error_of(results[i], i) <= (i == 0 ? 2 : 3) * unfused_[i] + floor(i));
    }
  }

  const Reference reference;

 private:
  double error_of(const Tensor& x, size_t i) const {
    return largest_difference(x.to_vector<double>(), reference.results[kinds_[i]]);
  }
  double floor(size_t i) const {
    return (size_of(dtype_) == 2 ? 1 : 16) * epsilon_of(dtype_) * reference.size_of_result(kinds_[i]);
  }

  DType dtype_;
  std::vector<size_t> kinds_{0, 1, 2, 3};  // for each result, its place among the reference's
  Values unfused_;
};

Tensor with_nan_unless(const std::vector<bool>& is_seen, const Tensor& x) {
  std::vector<double> values = x.to_vector<double>();
  for (size_t i = 0; i < values.size(); ++i) values[i] = is_seen[i / x.dim(-1)] ? values[i] : NAN;
  return Tensor::from(values, x.shape()).to(x.dtype()).to(x.device());
}

}  // namespace

AttentionInputs AttentionInputs::draw(const Shape& q_shape, int64_t keys, int64_t kv_heads, DType dtype,
                                      Device device, int64_t value_size) {
  const auto normal = [&](const Shape& shape) { return random::normal(shape, 1, dtype, device); };
  const Shape k_shape = q_shape.with(-3, keys).with(-2, kv_heads);
  if (value_size == 0) value_size = q_shape[-1];
  return {normal(q_shape), normal(k_shape), normal(k_shape.with(-1, value_size)),
          normal(q_shape.with(-1, value_size))};
}

Pattern random_pattern(int sequences, int queries, int keys, Dice& dice) {
  std::vector<Pattern> each;
  for (int s = 0; s < sequences; ++s) {
    const int step = dice.pick({1, 128}), reach = dice.pick({-1, 0, 5, 100}),
              rows = dice.pick({1, 40, 128, 1000});
    const auto position = [&] { return std::min(keys, dice.between(0, keys / step + 1) * step); };
    std::vector<Interval> shared;
    each.push_back(Pattern::from_intervals(queries, keys, [&](int i) {
      if (i % rows == 0) {
        shared.resize(dice.between(0, 3));
        for (Interval& x : shared) std::tie(x.begin, x.end) = std::minmax({position(), position()});
      }
      std::vector<Interval> row = shared;
      if (reach >= 0 && i < keys) row.push_back({std::max(0, i - reach), i + 1});
      return row;
    }));
  }
  return Pattern::stack(each);
}

std::vector<Tensor> run_attention(const AttentionInputs& in, const AttentionOptions& options) {
  const random::State callers = random::state();
  random::seed(kAttentionSeed);
  const Var q = Var::parameter(in.q), k = Var::parameter(in.k), v = Var::parameter(in.v);
  for (const Var& x : learnable(options)) x.zero_grad();
  Tape tape;
  const Var o = attention(q, k, v, options);
  tape.backward(o, in.d_o);
  random::set_state(callers);
  std::vector results{o.value(), q.grad(), k.grad(), v.grad()};
  for (const Var& x : learnable(options)) {
    if (x.requires_grad()) results.push_back(x.grad().clone());
  }
  return results;
}

std::vector<Backend> fused_backends(const AttentionInputs& in, AttentionOptions options) {
  std::vector<Backend> backends;
  for (const Backend backend : {Backend::tiled, Backend::flash2, Backend::flash3}) {
    options.backend = backend;
    if (error_of([&] { choose_backend(in.q, in.k, in.v, options); }).find("cannot take") ==
        std::string::npos) {
      backends.push_back(backend);
    }
  }
  return backends;
}

// With equal scores and one-hot values, the output is the dropped probabilities themselves.
std::vector<bool> dropout_mask(const AttentionInputs& in, AttentionOptions options) {
  constexpr int64_t kWidth = 256;
  options = {.dropout = options.dropout,
             .backend = Backend::unfused,
             .query_sequences = options.query_sequences,
             .key_sequences = options.key_sequences};
  for (auto* sequences : {&options.query_sequences, &options.key_sequences}) {
    if (*sequences) *sequences = Sequences((*sequences)->offsets(), Device::cpu);
  }
  const int64_t keys = in.k.dim(-3);
  const int64_t rows = in.q.numel() / in.q.dim(-1);
  const auto starts = starts_of(in.k, options.key_sequences);
  std::vector<bool> kept(rows * keys);
  for (int64_t first = 0; first < keys; first += kWidth) {
    const Tensor q = Tensor::zeros(in.q.shape().with(-1, kWidth));
    const Tensor v = Tensor::zeros(in.k.shape().with(-2, 1).with(-1, kWidth));
    for (size_t s = 0; s + 1 < starts.size(); ++s) {
      for (int64_t d = 0; d < kWidth && starts[s] + first + d < starts[s + 1]; ++d) {
        v.mutable_data<float>()[(starts[s] + first + d) * kWidth + d] = 1;
      }
    }
    const std::vector<float> o = run_attention({q, v, v, q}, options)[0].to_vector();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t d = 0; d < std::min(kWidth, keys - first); ++d)
        kept[row * keys + first + d] = o[row * kWidth + d] != 0;
    }
  }
  return kept;
}

void check_accuracy(const AttentionInputs& in, AttentionOptions options) {
  INFO("q ", in.q, ", k ", in.k.shape(), ", causal ", static_cast<int>(options.causal), ", window ",
       options.window.left, " ", options.window.right, ", dropout ", options.dropout);
  INFO("mask ", options.mask, ", bias ", options.bias.value(), ", slopes ", options.alibi_slopes,
       ", softcap ", options.softcap);
  INFO("v ", in.v.shape(), ", pattern ", options.pattern.defined(), ", relative bias ",
       options.relative_bias.value(), ", sinks ", options.sinks.value());
  const Yardstick yardstick(in, options);
  std::vector<Backend> backends = fused_backends(in, options);
  for (const Backend backend : backends) {
    INFO(name_of(backend));
    options.backend = backend;
    yardstick.check(run_attention(in, options));
    check_statistics(in, options, yardstick.reference.log_sums);
  }
  const std::vector<bool>& is_seen = yardstick.reference.is_seen;
  if (std::ranges::count(is_seen, false) == 0) return;
  const AttentionInputs poisoned{in.q, with_nan_unless(is_seen, in.k), with_nan_unless(is_seen, in.v),
                                 in.d_o};
  backends.push_back(Backend::unfused);
  for (const Backend backend : backends) {
    INFO(name_of(backend), " with NaN in the unseen keys");
    options.backend = backend;
    yardstick.check(run_attention(poisoned, options));
  }
}

void check_results(const AttentionInputs& in, AttentionOptions options, const std::vector<Tensor>& results) {
  Yardstick(in, std::move(options)).check(results);
}

}  // namespace test
