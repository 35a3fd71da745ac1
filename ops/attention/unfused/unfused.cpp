// Attention as the paper writes it. Softmax and the second product both keep P, which is Tq x Tk for each
// head.
#include "flashtape/autograd/tape.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/attention/problem.h"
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

// The mask and ALiBi as one constant, with size 1 along the batch and the heads where they are the same.
Tensor offsets_like(const Var& s, const Problem& problem, int first_sequence) {
  const ScoreRules rules{.mask = problem.rules.mask, .slopes = problem.rules.slopes};
  const auto size = [&](int dim, bool varies) {
    return static_cast<int>(varies ? s.dim(dim) : std::min<int64_t>(1, s.dim(dim)));
  };
  const int batch = size(0, (rules.mask.batch_bytes | rules.slopes.batch_bytes) != 0);
  const int heads = size(1, (rules.mask.head_bytes | rules.slopes.head_bytes) != 0);
  const int queries = size(2, rules.slopes || rules.mask.first.query != 0), keys = size(3, true);
  Tensor offsets = Tensor::empty({batch, heads, queries, keys}, s.dtype(), s.device());
  dispatch_floating(s.dtype(), [&]<class T>() {
    const ScoreOffsets<T> formula{rules,
                                  first_sequence,
                                  heads,
                                  queries,
                                  keys,
                                  problem.diagonal(size(2, true), keys),
                                  offsets.mutable_data<T>()};
    run_as<T>(s.device(), Each<ScoreOffsets<T>>{offsets.numel(), formula});
  });
  return offsets;
}

// s is [B, Hq, Tq, Tk]. An f32 bias, or ALiBi's large distances, would not survive 16 bits.
Var apply_rules(Var s, const Problem& problem, const Var& bias, int first_sequence) {
  const ScoreRules& rules = problem.rules;
  if (rules.slopes || (bias.defined() && bias.dtype() != s.dtype())) s = cast(s, accumulator_of(s.dtype()));
  if (rules.softcap != 0) s = tanh(s / rules.softcap) * rules.softcap;
  if (bias.defined()) s = s + cast(bias, s.dtype());
  return rules.mask || rules.slopes ? s + offsets_like(s, problem, first_sequence) : s;
}

// q [B, Tq, Hq, D], k and v [B, Tk, Hkv, D].
Var attend(const Var& q, const Var& k, const Var& v, const Var& bias, const Problem& problem,
           int first_sequence) {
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
    p = apply_rules(reshape(p, {q.dim(0), q.dim(2), q.dim(1), k.dim(1)}), problem, bias, first_sequence);
    p = cast(softmax(p, problem.band(q.dim(1), k.dim(1))), q.dtype());
    p = reshape(drop_probabilities(p, problem, first_sequence), grouped);
  }
  return reshape(contiguous(permute(matmul(p, by_head(v)), {0, 3, 1, 2, 4})), q.shape());
}

// The corner of a bias that belongs to one of the packed sequences.
Var bias_of_sequence(Var bias, int s, int64_t queries, int64_t keys) {
  if (bias.rank() == 4 && bias.dim(0) > 1) bias = slice(bias, 0, s, s + 1);
  if (bias.rank() >= 2 && bias.dim(-2) != 1) bias = slice(bias, -2, 0, queries);
  return bias.rank() >= 1 && bias.dim(-1) != 1 ? slice(bias, -1, 0, keys) : bias;
}

}  // namespace

Var unfused_attention(const Var& q, const Var& k, const Var& v, const Problem& problem,
                      const AttentionOptions& options) {
  if (!options.query_sequences || !options.key_sequences) return attend(q, k, v, options.bias, problem, 0);
  if (problem.batch == 0) return q;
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
                             bias_of_sequence(options.bias, s, queries.dim(1), keys.dim(1)), problem, s));
  }
  return reshape(concat(outputs, 1), q.shape());
}

}  // namespace ft::detail
