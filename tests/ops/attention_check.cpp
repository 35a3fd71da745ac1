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

bool sees(const AttentionOptions& options, int64_t i, int64_t j, int64_t diagonal) {
  if (options.causal == Causal::top_left && j > i) return false;
  if (options.causal == Causal::bottom_right && j > i + diagonal) return false;
  if (options.window.left >= 0 && j < i + diagonal - options.window.left) return false;
  return options.window.right < 0 || j <= i + diagonal + options.window.right;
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
        mask_keys_(in.k.dim(-3)),
        q_(in.q.to_vector<double>()),
        k_(in.k.to_vector<double>()),
        v_(in.v.to_vector<double>()),
        do_(in.d_o.to_vector<double>()),
        mask_(options.mask),
        bias_(options.bias.value()),
        slopes_(options.alibi_slopes),
        kept_(options.dropout > 0 ? dropout_mask(in, options) : std::vector<bool>()) {
    results = {Values(q_.size()), Values(q_.size()), Values(k_.size()), Values(k_.size())};
    if (options.bias.requires_grad()) results.emplace_back(bias_.values.size());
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
  // cancel, as in a row that sees one key, it is the size of one term instead, up to 1.
  double size_of_result(size_t result) const {
    const auto typical = [](const Values& x) {
      return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) /
                       static_cast<double>(std::max<size_t>(1, x.size())));
    };
    const double ds = largest_probability_ * typical(do_) * typical(v_) * std::sqrt(dim_);
    const double through_scores = ds * std::abs(score_scale_);
    const std::array terms{largest_probability_ * typical(v_), through_scores * typical(k_),
                           through_scores * typical(q_), largest_probability_ * typical(do_), ds};
    return std::max(scale_of(results[result]), std::min(1.0, terms[result]));
  }

  std::vector<Values> results;  // o, dq, dk, dv, and perhaps dbias
  Values log_sums;              // [row, head]

 private:
  double dot(const double* a, const double* b) const {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t d = 0; d < dim_; ++d) total += a[d] * b[d];
    return total;
  }

  void add(double* to, double weight, const double* from) const {
    for (int64_t d = 0; weight != 0 && d < dim_; ++d) to[d] += weight * from[d];
  }

  void run_head(int64_t s, int64_t first_query, int64_t queries, int64_t first_key, int64_t keys, int64_t h) {
    const double scale = score_scale_;
    const double keep_scale = 1 / (1 - std::round(options_.dropout * 256) / 256);
    const auto row = [&](int64_t i) { return (first_query + i) * heads_ + h; };
    const auto key = [&](int64_t j) {
      return ((first_key + j) * kv_heads_ + h / (heads_ / kv_heads_)) * dim_;
    };
    std::vector<Values> p(queries, Values(keys)), ds = p, through_cap = p;
#pragma omp parallel for if (queries * keys > 1000)
    for (int64_t i = 0; i < queries; ++i) {
      const int64_t at = row(i) * dim_;
      double most = -INFINITY, total = 0, delta = 0;
      for (int64_t j = 0; j < keys; ++j) {
        p[i][j] = -INFINITY;
        if (!sees(options_, i, j, keys - queries) || mask_.get({s, h, i, j}, 1) == 0) continue;
        const double x = scale * dot(&q_[at], &k_[key(j)]), cap = options_.softcap;
        through_cap[i][j] = cap == 0 ? scale : scale / std::pow(std::cosh(x / cap), 2);
        p[i][j] = (cap == 0 ? x : cap * std::tanh(x / cap)) + bias_.get({s, h, i, j}, 0) -
                  slopes_.get({0, 0, s, h}, 0) * static_cast<double>(std::abs(i + keys - queries - j));
        most = std::max(most, p[i][j]);
      }
      for (double& x : p[i]) total += x = most == -INFINITY ? 0 : std::exp(x - most);
      log_sums[row(i)] = most + std::log(total);
      const auto factor = [&](int64_t j) {
        return kept_.empty() || kept_[row(i) * mask_keys_ + j] ? keep_scale : 0;
      };
      for (int64_t j = 0; j < keys && total > 0; ++j) {
        p[i][j] /= total;
        ds[i][j] = factor(j) * dot(&do_[at], &v_[key(j)]);
        delta += p[i][j] * ds[i][j];
      }
      for (int64_t j = 0; j < keys; ++j) {
        ds[i][j] = p[i][j] * (ds[i][j] - delta);
        p[i][j] *= factor(j);
        add(&results[0][at], p[i][j], &v_[key(j)]);
        add(&results[1][at], ds[i][j] * through_cap[i][j], &k_[key(j)]);
      }
    }
#pragma omp parallel for if (queries * keys > 1000)
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t i = 0; i < queries; ++i) {
        add(&results[2][key(j)], ds[i][j] * through_cap[i][j], &q_[row(i) * dim_]);
        add(&results[3][key(j)], p[i][j], &do_[row(i) * dim_]);
      }
    }
    for (const Values& of_query : p) {
      for (const double x : of_query) largest_probability_ = std::max(largest_probability_, x);
    }
    for (int64_t i = 0; i < queries && results.size() == 5; ++i) {
      for (int64_t j = 0; j < keys; ++j) results[4][bias_.index({s, h, i, j})] += ds[i][j];
    }
  }

  const AttentionOptions& options_;
  int64_t heads_, kv_heads_, dim_, mask_keys_;
  Values q_, k_, v_, do_;
  Table mask_, bias_, slopes_;
  std::vector<bool> kept_;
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
    options.backend = Backend::unfused;
    for (const Tensor& x : run_attention(in, options)) {
      unfused_.push_back(error_of(x, unfused_.size()));
      // It must itself be right. A bias that all keys share has a gradient of 0, which leaves the rounding of
      // a whole sum with no magnitude to measure it by.
      const bool cancels = unfused_.size() == 5 && (x.rank() == 0 || x.dim(-1) == 1);
      CHECK(unfused_.back() <= (cancels ? 32 : 8) * floor(unfused_.size() - 1));
    }
  }

  void check(const std::vector<Tensor>& results) const {
    REQUIRE(results.size() == unfused_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      INFO(std::string(std::array{"o", "dq", "dk", "dv", "dbias"}[i]));
      CHECK(error_of(results[i], i) <= (i == 0 ? 2 : 3) * unfused_[i] + floor(i));
    }
  }

  const Reference reference;

 private:
  double error_of(const Tensor& x, size_t i) const {
    return largest_difference(x.to_vector<double>(), reference.results[i]);
  }
  double floor(size_t i) const {
    return (size_of(dtype_) == 2 ? 1 : 16) * epsilon_of(dtype_) * reference.size_of_result(i);
  }

  DType dtype_;
  Values unfused_;
};

}  // namespace

AttentionInputs AttentionInputs::draw(const Shape& q_shape, int64_t keys, int64_t kv_heads, DType dtype,
                                      Device device) {
  const auto normal = [&](const Shape& shape) { return random::normal(shape, 1, dtype, device); };
  const Shape k_shape = q_shape.with(-3, keys).with(-2, kv_heads);
  return {normal(q_shape), normal(k_shape), normal(k_shape), normal(q_shape)};
}

std::vector<Tensor> run_attention(const AttentionInputs& in, const AttentionOptions& options) {
  const random::State callers = random::state();
  random::seed(kAttentionSeed);
  const Var q = Var::parameter(in.q), k = Var::parameter(in.k), v = Var::parameter(in.v);
  options.bias.zero_grad();
  Tape tape;
  const Var o = attention(q, k, v, options);
  tape.backward(o, in.d_o);
  random::set_state(callers);
  std::vector results{o.value(), q.grad(), k.grad(), v.grad()};
  if (options.bias.requires_grad()) results.push_back(options.bias.grad().clone());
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
  const Yardstick yardstick(in, options);
  for (const Backend backend : fused_backends(in, options)) {
    INFO(name_of(backend));
    options.backend = backend;
    yardstick.check(run_attention(in, options));
    check_statistics(in, options, yardstick.reference.log_sums);
  }
}

void check_results(const AttentionInputs& in, AttentionOptions options, const std::vector<Tensor>& results) {
  Yardstick(in, std::move(options)).check(results);
}

}  // namespace test
