// Muon steps each matrix along its momentum, with the singular values of that brought near 1.
#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/norm/norm.h"
#include "flashtape/ops/parallel/collectives.h"
#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {
namespace {

constexpr double kFirstMomentum = 0.85;  // of a warm-up

// One Newton-Schulz iteration maps each singular value s to a s + b s^3 + c s^5.
struct Quintic {
  double a, b, c;
};

// Five iterations have Jordan's coefficients. Of fewer, each is the quintic nearest to 1 on the interval that
// the one before leaves, with 2% to spare for rounding. Three bring [0.015, 1] within 0.2 of 1, and four
// [0.004, 1].
std::vector<Quintic> quintics_for(int iterations) {
  constexpr Quintic kFirst{7.5598, -20.8383, 14.7170};
  if (iterations == 3) return {kFirst, {3.4413, -2.5894, 0.5248}, {2.3872, -1.6956, 0.3976}};
  if (iterations == 4)
    return {kFirst, {4.0953, -3.3128, 0.6866}, {3.3676, -2.5083, 0.5067}, {2.3321, -1.6499, 0.3932}};
  return std::vector<Quintic>(5, {3.4445, -4.7750, 2.0315});
}

// Scales each of the matrices [N, rows, columns] in place, to this Frobenius norm.
template <class T>
void scale_to_norm(const Tensor& matrices, double norm) {
  const int64_t count = matrices.dim(0), elements = matrices.shape().numel(1);
  const Tensor squares = sum_of(Square(), {count, 1, 1}, matrices);
  const auto launch = [&]<int V>() {
    const ScaleToNorm<T, V> formula{elements / V, Real<T>(norm), squares.data<Real<T>>(),
                                    matrices.mutable_data<T>()};
    run_as<T>(matrices.device(), Each<ScaleToNorm<T, V>>{matrices.numel() / V, formula});
  };
  elements % 8 == 0 ? launch.template operator()<8>() : launch.template operator()<1>();
}

// With G = X X^T, an iteration is X <- a (X + (b / a) (G + (c / b) G^2) X). Each sum there is a product's
// residual, so that nothing else passes over the matrices. That leaves the factors a, and these are all
// applied at the start: `x` holds X times `ahead`, the product of those that are still to come.
template <class T>
Tensor orthogonalised(Tensor x, const std::vector<Quintic>& quintics) {
  double ahead = 1;
  for (const Quintic& quintic : quintics) ahead *= quintic.a;
  scale_to_norm<T>(x, ahead);
  const bool tall =
      x.dim(1) > x.dim(2);  // Then X^T X is the smaller product, and it multiplies from the right.
  const int64_t size = std::min(x.dim(1), x.dim(2));
  const Tensor gram = Tensor::empty({x.dim(0), size, size}, x.dtype(), x.device()),
               polynomial = Tensor::like(gram);
  Tensor next = Tensor::like(x);
  for (const auto [a, b, c] : quintics) {
    const Tensor transposed = x.transpose(1, 2);
    gemm(tall ? transposed : x, tall ? x : transposed, {gram}, {.scale = 1 / (ahead * ahead)});
    gemm(gram, gram, {polynomial}, {.scale = c / b, .residual = gram});
    gemm(tall ? x : polynomial, tall ? polynomial : x, {next}, {.scale = b / a, .residual = x});
    std::swap(x, next);
    ahead /= a;
  }
  return x;
}

}  // namespace

void check(const MuonRule& rule) {
  require(0 <= rule.momentum && rule.momentum < 1 && rule.scale >= 0,
          "optimizer: Muon needs a momentum in [0, 1) and a scale of 0 or more");
  require(3 <= rule.iterations && rule.iterations <= 5 && rule.momentum_warmup >= 0,
          "optimizer: Muon needs 3, 4 or 5 iterations and a warm-up of 0 steps or more, got ",
          rule.iterations, " and ", rule.momentum_warmup);
}

std::vector<std::string> state_names(const MuonRule& /*rule*/) { return {"mean"}; }

void update(const MuonRule& rule, const std::vector<Span>& matrices, const StepScalars& step) {
  const Tensor& first = matrices[0].value;
  with_span_view(matrices[0], step, 0, 0, [&]<class T>(const SpanView<T>& view) {
    using R = Real<T>;
    Tensor directions =
        Tensor::empty({std::ssize(matrices), first.dim(0), first.dim(1)}, first.dtype(), first.device());
    const double drop = rule.momentum_warmup > 0 ? rule.momentum - kFirstMomentum : 0;
    for (int64_t i = 0; const Span& matrix : matrices) {
      for_each_weight(matrix, MuonMomentum<T>{SpanView<T>::of(matrix, view.factors), R(rule.momentum),
                                              R(drop), R(1.0 / std::max(1, rule.momentum_warmup)),
                                              matrix.state[0].mutable_data<R>(),
                                              directions.select(0, i++).mutable_data<T>()});
    }
    // Ranks that split a matrix each orthogonalise all of it. Its rows then come rank by rank, which does no
    // harm, because reordering a matrix's rows only reorders those of the result.
    const Split& split = matrices[0].split;
    const int dim = 1 + split.dim;
    const int64_t share = directions.dim(dim), first_of_share = split.group.rank() * share;
    if (!split.is_whole()) directions = all_gather(directions, dim, split.group).value();
    const Shape whole = directions.shape();
    const int64_t rows = matrices[0].block_rows > 0 ? matrices[0].block_rows : whole[1], columns = whole[2];
    directions = orthogonalised<T>(directions.reshape({-1, rows, columns}), quintics_for(rule.iterations))
                     .reshape(whole);
    // An orthogonal matrix's elements have a root mean square of 1 / sqrt(its longer side).
    double scale = rule.scale * std::sqrt(std::max(rows, columns));
    if (rule.even_rows) {
      directions =
          rms_norm(directions, Tensor::full({columns}, 1, first.dtype(), first.device()), 1e-12).value();
      scale = rule.scale;
    }
    directions = directions.slice(dim, first_of_share, first_of_share + share).contiguous();
    for (int64_t i = 0; const Span& matrix : matrices) {
      for_each_weight(matrix, MuonUpdate<T>{SpanView<T>::of(matrix, view.factors), R(scale),
                                            directions.select(0, i++).data<T>()});
    }
  });
}

}  // namespace ft::detail
