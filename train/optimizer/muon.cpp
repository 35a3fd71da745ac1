#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/view/view.h"
#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {
namespace {

// The matrix with the same singular vectors, and singular values near 1. From a norm of at most 1, each of
// five Newton-Schulz steps maps a singular value s to a s + b s^3 + c s^5, with Jordan's coefficients.
Tensor orthogonalised(const Tensor& matrix) {
  constexpr double kA = 3.4445, kB = -4.7750, kC = 2.0315;
  const bool tall = matrix.dim(0) > matrix.dim(1);
  const Var wide = cast(matrix, accumulator_of(matrix.dtype()));
  Tensor x = (wide / (sqrt(sum(wide * wide)) + 1e-20)).value().to(matrix.dtype());
  const int64_t size = std::min(x.dim(0), x.dim(1));
  for (int step = 0; step < 5; ++step) {
    const Tensor gram = Tensor::empty({size, size}, x.dtype(), x.device());
    gemm(tall ? x.transpose(0, 1) : x, tall ? x : x.transpose(0, 1), {gram});
    const Tensor polynomial = (Var(gram) * kB).value(), next = (Var(x) * kA).value();
    gemm(gram, gram, {polynomial, true}, {.scale = kC});
    gemm(tall ? x : polynomial, tall ? polynomial : x, {next, true});
    x = next;
  }
  return x;
}

}  // namespace

void check(const MuonRule& rule) {
  require(0 <= rule.momentum && rule.momentum < 1 && rule.scale >= 0,
          "optimizer: Muon needs a momentum in [0, 1) and a scale of 0 or more");
}

std::vector<std::string> state_names(const MuonRule& /*rule*/) { return {"mean"}; }

void update(const MuonRule& rule, const Span& span, const StepScalars& step) {
  with_span_view(span, step, 0, 0, [&]<class T>(const SpanView<T>& view) {
    using R = Real<T>;
    Tensor direction = Tensor::like(span.value);
    const MuonMomentum<T> momentum{view, R(rule.momentum), span.state[0].mutable_data<R>(),
                                   direction.mutable_data<T>()};
    for_each_weight(span, momentum);
    direction = orthogonalised(direction);
    // An orthogonal matrix's elements have a root mean square of 1 / sqrt(its longer side).
    const double scale = rule.scale * std::sqrt(std::max(direction.dim(0), direction.dim(1)));
    for_each_weight(span, MuonUpdate<T>{view, R(scale), direction.data<T>()});
  });
}

}  // namespace ft::detail
