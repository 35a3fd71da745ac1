// Attention as the paper writes it. Softmax and the second product both keep P, which is Tq x Tk for each
// head.
#include "flashtape/autograd/tape.h"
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

// q [B, Tq, Hq, D], k and v [B, Tk, Hkv, D].
Var attend(const Var& q, const Var& k, const Var& v, const Problem& problem, int first_sequence) {
  // A view [B, Hkv, G, T, D]. G is 1 for k and v, which broadcast over the query heads that share them.
  const auto by_head = [&](const Var& x) {
    const Shape grouped{x.dim(0), x.dim(1), problem.kv_heads, x.dim(2) / problem.kv_heads, x.dim(3)};
    return permute(reshape(x, grouped), {0, 2, 3, 1, 4});
  };
  Var p;  // [B, Hkv, G, Tq, Tk]
  {
    const Scope scope(kSoftmaxScope);
    p = softmax(matmul(by_head(q), transpose(by_head(k), -1, -2), problem.scale),
                problem.band(q.dim(1), k.dim(1)));
    p = drop_probabilities(p, problem, first_sequence);
  }
  return reshape(contiguous(permute(matmul(p, by_head(v)), {0, 3, 1, 2, 4})), q.shape());
}

}  // namespace

Var unfused_attention(const Var& q, const Var& k, const Var& v, const Problem& problem,
                      const AttentionOptions& options) {
  if (!options.query_sequences || !options.key_sequences) return attend(q, k, v, problem, 0);
  if (problem.batch == 0) return q;
  std::vector<Var> outputs;
  for (int s = 0; s < problem.batch; ++s) {
    const auto part = [s](const Var& x, const Sequences& sequences) {
      const Var rows = slice(x, 0, sequences.offsets()[s], sequences.offsets()[s + 1]);
      return reshape(rows, {1, rows.dim(0), x.dim(1), x.dim(2)});
    };
    outputs.push_back(attend(part(q, *options.query_sequences), part(k, *options.key_sequences),
                             part(v, *options.key_sequences), problem, s));
  }
  return reshape(concat(outputs, 1), q.shape());
}

}  // namespace ft::detail
