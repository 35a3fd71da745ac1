// Attention as the paper writes it. Softmax and the second product both keep P, which is Tq x Tk for each
// head.
#include "flashtape/autograd/tape.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/attention/rules/mask_cells.h"
#include "flashtape/ops/attention/rules/unseen_keys.h"
#include "flashtape/ops/index/index.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/view/view.h"

namespace ft::detail {
namespace {

// Unlike the public dropout, it draws the mask that the fused backends draw.
Var drop_probabilities(const Var& p, const Problem& problem, int first_sequence) {
  if (problem.dropout.threshold == 0) return p;
  const auto drop = [dropout = problem.dropout, heads = problem.heads, first_sequence](const Tensor& tensor) {
    const Tensor x = tensor.contiguous();
    Tensor y = Tensor::like(x);
    dispatch_floating(x.dtype(), [&]<class T>() {
      using Drop = DropProbabilities<T>;
      const Drop formula{
          dropout,     first_sequence,     heads, static_cast<int>(x.dim(-2)), static_cast<int>(x.dim(-1)),
          x.data<T>(), y.mutable_data<T>()};
      const int64_t groups = x.dim(0) * heads * Drop::groups(formula.queries) * Drop::groups(formula.keys);
      run_as<T>(x.device(), Each<Drop>{groups, formula});
    });
    return y;
  };
  return record("dropout", {p}, drop(p.value()), {},
                [drop](Backward& pass) { pass.add_grad(0, drop(pass.output_grad())); });
}

// The pattern, the mask, ALiBi and a band as one constant, with size 1 along whatever they do not depend on.
Tensor offsets_like(const Var& s, const Problem& problem, const std::optional<Band>& band,
                    int first_sequence) {
  const ScoreRules& all = problem.rules;
  const ScoreRules rules{
      .mask = all.mask, .slopes = all.slopes, .has_pattern = all.has_pattern, .by_query = all.by_query};
  const auto size = [&](int dim, bool varies) {
    return static_cast<int>(varies ? s.dim(dim) : std::min<int64_t>(1, s.dim(dim)));
  };
  const int batch = size(0, (rules.mask.batch_bytes | rules.slopes.batch_bytes | rules.by_query.batch) != 0);
  const int heads = size(1, (rules.mask.head_bytes | rules.slopes.head_bytes) != 0);
  const int queries = size(2, band || rules.has_pattern || rules.slopes || rules.mask.first.query != 0);
  const int keys = size(3, true);
  Tensor offsets = Tensor::empty({batch, heads, queries, keys}, s.dtype(), s.device());
  dispatch_floating(s.dtype(), [&]<class T>() {
    const ScoreOffsets<T> formula{rules,
                                  BandedMatrix::make(queries, keys, band.value_or(Band())),
                                  first_sequence,
                                  heads,
                                  problem.diagonal(size(2, true), keys),
                                  offsets.mutable_data<T>()};
    run_as<T>(s.device(), Each<ScoreOffsets<T>>{offsets.numel(), formula});
  });
  return offsets;
}

// A relative bias as a dense one, [Hq, Tq, Tk].
Var dense_bias(const Var& table, const Problem& problem, int64_t queries, int64_t keys) {
  const Tensor entries = Tensor::empty({queries * keys}, DType::i32, problem.device);
  run(problem.device, Each<RelativeEntries>{entries.numel(),
                                            {keys, problem.relative_centre - problem.diagonal(queries, keys),
                                             table.dim(1), entries.mutable_data<int32_t>()}});
  return reshape(index_select(table, 1, entries), {table.dim(0), queries, keys});
}

// s is [B, Hq, Tq, Tk]. An option in f32, or ALiBi's large distances, would not survive 16 bits.
Var probabilities_of(Var s, const Problem& problem, const AttentionOptions& options, const Var& bias,
                     int first_sequence) {
  const ScoreRules& rules = problem.rules;
  const auto is_wider = [&](const Var& x) { return x.defined() && x.dtype() != s.dtype(); };
  if (rules.slopes || is_wider(bias) || is_wider(options.relative_bias) || is_wider(options.sinks))
    s = cast(s, accumulator_of(s.dtype()));
  if (rules.softcap != 0) s = tanh(s / rules.softcap) * rules.softcap;
  if (bias.defined()) s = s + cast(bias, s.dtype());
  if (rules.has_relative)
    s = s + dense_bias(cast(options.relative_bias, s.dtype()), problem, s.dim(2), s.dim(3));
  const Band band = problem.band(s.dim(2), s.dim(3));
  if (!options.sinks.defined()) {
    if (rules.has_pattern || rules.mask || rules.slopes)
      s = s + offsets_like(s, problem, std::nullopt, first_sequence);
    return softmax(s, band);
  }
  // The sinks are a last column, which is outside the band.
  const Var sinks =
      broadcast_to(reshape(cast(options.sinks, s.dtype()), {problem.heads, 1, 1}), s.shape().with(3, 1));
  s = s + offsets_like(s, problem, band, first_sequence);
  return slice(softmax(concat({s, sinks}, 3)), 3, 0, s.dim(3));
}

// q [B, Tq, Hq, D], k [B, Tk, Hkv, D] and v [B, Tk, Hkv, Dv].
Var attend(const Var& q, const Var& k, const Var& v, const Var& bias, const Problem& problem,
           const AttentionOptions& options, int first_sequence) {
  // A view [B, Hkv, G, T, D]. G is 1 for k and v, which broadcast over the query heads that share them.
  const auto by_head = [&](const Var& x) {
    const Shape grouped{x.dim(0), x.dim(1), problem.kv_heads, x.dim(2) / problem.kv_heads, x.dim(3)};
    return permute(reshape(x, grouped), {0, 2, 3, 1, 4});
  };
  Var p;  // [B, Hkv, G, Tq, Tk]
  {
    const Scope scope(kSoftmaxScope);
    p = matmul(by_head(q), transpose(by_head(k), -1, -2), problem.scale);
    const Shape grouped = p.shape();
    p = reshape(p, {q.dim(0), q.dim(2), q.dim(1), k.dim(1)});
    p = cast(probabilities_of(std::move(p), problem, options, bias, first_sequence), q.dtype());
    p = reshape(drop_probabilities(p, problem, first_sequence), grouped);
  }
  return reshape(contiguous(permute(matmul(p, by_head(v)), {0, 3, 1, 2, 4})), q.shape().with(3, v.dim(3)));
}

// Unseen keys get no gradient in any case, so the copies pass theirs on as it is.
std::pair<Var, Var> hide_unseen_keys(Problem problem, const Var& k, const Var& v) {
  if (!problem.may_have_unseen_keys) return {k, v};
  const Tensor cells = find_mask_cells(problem);
  const auto copies = without_unseen_keys(problem, k.value(), v.value());
  const auto pass_on = [](Backward& pass) { pass.add_grad(0, pass.output_grad()); };
  return {record("hide_keys", {k}, copies.first, {}, pass_on),
          record("hide_keys", {v}, copies.second, {}, pass_on)};
}

// The corner of a bias that belongs to one of the packed sequences.
Var bias_of_sequence(Var bias, int s, int64_t queries, int64_t keys) {
  if (bias.rank() == 4 && bias.dim(0) > 1) bias = slice(bias, 0, s, s + 1);
  if (bias.rank() >= 2 && bias.dim(-2) != 1) bias = slice(bias, -2, 0, queries);
  return bias.rank() >= 1 && bias.dim(-1) != 1 ? slice(bias, -1, 0, keys) : bias;
}

}  // namespace

Var unfused_attention(const Var& q, const Var& given_k, const Var& given_v, Problem problem,
                      const AttentionOptions& options) {
  const PreparedRules prepared(problem, {.pattern = options.pattern});
  const auto [k, v] = hide_unseen_keys(problem, given_k, given_v);
  if (!options.query_sequences || !options.key_sequences)
    return attend(q, k, v, options.bias, problem, options, 0);
  const Shape shape = q.shape().with(-1, v.dim(-1));
  if (problem.batch == 0) return reshape(q, shape);
  require(
      problem.device == Device::cpu || dry_run() || !gpu::is_capturing(),
      "unfused attention launches other kernels for each packing of sequences, so it cannot be replayed as "
      "a CUDA graph; turn the graph off (--no-graph)");
  std::vector<Var> outputs;
  for (int s = 0; s < problem.batch; ++s) {
    const auto part = [s](const Var& x, const Sequences& sequences) {
      const Var rows = slice(x, 0, sequences.offsets()[s], sequences.offsets()[s + 1]);
      return reshape(rows, {1, rows.dim(0), x.dim(1), x.dim(2)});
    };
    const Var queries = part(q, *options.query_sequences), keys = part(k, *options.key_sequences);
    outputs.push_back(attend(queries, keys, part(v, *options.key_sequences),
                             bias_of_sequence(options.bias, s, queries.dim(1), keys.dim(1)), problem, options,
                             s));
  }
  return reshape(concat(outputs, 1), shape);
}

}  // namespace ft::detail
