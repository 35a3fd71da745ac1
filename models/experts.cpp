// Each token has a row for each of its choices. The rows are sorted by expert, go through two grouped
// products, and are put back in the tokens' order.
#include "flashtape/models/experts.h"

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/dropout/dropout.h"
#include "flashtape/ops/index/along.h"
#include "flashtape/ops/index/index.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/ops/map/builtin.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/softmax/softmax.h"
#include "flashtape/ops/sort/sort.h"
#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

ExpertsOptions checked_options(const std::string& name, ExpertsOptions options) {
  require(options.width >= 1 && options.hidden >= 0, name,
          ": experts need a width, and a hidden size that is not negative");
  require(1 <= options.chosen && options.chosen <= options.experts, name, ": cannot choose ", options.chosen,
          " of ", options.experts, " experts");
  require(options.balance >= 0, name, ": the weight of the balancing loss must be at least 0, got ",
          options.balance);
  require(0 <= options.dropout && options.dropout < 1, name, ": dropout must be in [0, 1), got ",
          options.dropout);
  if (options.hidden == 0)
    options.hidden = detail::round_up(detail::ceil_div(4 * options.width, options.chosen), 8);
  return options;
}

// Rows [N x chosen, C] in the sorted order, as [N, chosen, C] in the tokens' order.
Tensor unsorted(const Tensor& rows, const Tensor& order, int64_t chosen) {
  const Tensor result = Tensor::like(rows);
  detail::write_along("Experts: row", result, 0, order.reshape({order.numel(), 1}), rows);
  return result.reshape({rows.dim(0) / chosen, chosen, rows.dim(1)});
}

// This is index_select(tokens, 0, order / chosen). Since each token has as many rows, its gradient needs no
// atomic additions.
Var spread(const Var& tokens, const Tensor& order, int64_t chosen) {
  const Tensor rows = index_select(tokens.value(), 0, (order / chosen).value()).value();
  return record("spread", {tokens}, rows, {{"order", order}}, [chosen](Backward& pass) {
    pass.add_grad(0, sum(unsorted(pass.output_grad(), pass.saved("order"), chosen), 1).value());
  });
}

// Each token's weighted sum of its rows, [N, 1, C], for weights [N, chosen, 1].
Var collect(const Var& rows, const Var& weights, const Tensor& order) {
  const Tensor own = unsorted(rows.value(), order, weights.dim(1));
  const Tensor y = Tensor::empty(own.shape().with(1, 1), own.dtype(), own.device());
  detail::reduce_into({y}, own.shape(), detail::Product(), own, weights.value());
  const Var in_order = record("unsort", {rows}, own, {{"order", order}}, [](Backward& pass) {
    pass.add_grad(
        0, index_select(pass.output_grad().reshape(pass.input_shape(0)), 0, pass.saved("order")).value());
  });
  return record("collect", {in_order, weights}, y, {{"a", own}, {"b", weights.value()}}, [](Backward& pass) {
    detail::add_elementwise_grads<detail::LibraryCompiler, 2>(
        pass, pass.output_grad().broadcast_to(pass.input_shape(0)), detail::Product());
  });
}

}  // namespace

Experts::Experts(Parameters& parameters, const std::string& name, const ExpertsOptions& given)
    : options(checked_options(name, given)),
      router(parameters, name + ".router", options.width, options.experts, false, options.deviation) {
  const auto weights = [&](const char* suffix, int64_t out, int64_t in, double deviation) {
    return parameters.add(name + suffix,
                          detail::initial_weights(parameters, {options.experts, out, in}, deviation));
  };
  up = weights(".experts_up.weight", (is_gated(options.activation) ? 2 : 1) * options.hidden, options.width,
               options.deviation);
  down = weights(".experts_down.weight", options.width, options.hidden, options.out_deviation);
}

Routing Experts::route(const Var& x) const {
  require(x.rank() >= 1 && x.dim(-1) == options.width, "Experts: expected x [..., ", options.width, "], got ",
          x.value());
  const Var scores = router(reshape(x, {-1, options.width}));
  const TopK best = topk(scores, options.chosen, -1);
  return {best.indices, options.chosen > 1 ? softmax(best.values) : gather(softmax(scores), -1, best.indices),
          scores};
}

Var Routing::balancing_loss() const {
  const DType real = accumulator_of(scores.dtype());
  const Tensor chose =
      equal(experts.reshape({experts.numel(), 1}), Tensor::range(scores.dim(1), scores.device()));
  const Var counts = cast(sum(chose, 0), real), probabilities = sum(softmax(cast(scores, real)), 0);
  const double pairs = static_cast<double>(experts.numel()) * static_cast<double>(scores.dim(0));
  return sum(counts * probabilities) * (static_cast<double>(scores.dim(1)) / std::max(pairs, 1.0));
}

Var Experts::add_to(const Var& stream, const Var& x, const Pass& pass) const {
  const Scope scope("mlp");
  Routing routing = route(x);
  if (pass.training && options.balance > 0)
    routing.weights = with_penalty(routing.weights, options.balance * routing.balancing_loss());
  const TopK sorted = sort(routing.experts.reshape({-1}), 0);
  const Tensor& groups = sorted.values.value();
  const Var rows = spread(reshape(x, {-1, options.width}), sorted.indices, options.chosen);
  const Var results =
      grouped_linear(activate(options.activation, grouped_linear(rows, up, groups)), down, groups);
  const Var y = collect(results, unsqueeze(routing.weights, -1), sorted.indices);
  return dropout(reshape(y, x.shape()), pass.dropout(options.dropout), stream);
}

}  // namespace ft
