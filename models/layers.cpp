#include "flashtape/models/layers.h"

#include "flashtape/core/kernel.h"
#include "flashtape/core/random.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/embedding/embedding.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/norm/norm.h"
#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

int64_t padded_rows(int64_t count) { return detail::round_up(count, count > 1024 ? 128 : 8); }

}  // namespace

// With no deviation, one zero stands for all, so that a model which is about to be loaded needs no f32 copy.
Tensor detail::initial_weights(const Parameters& parameters, const Shape& shape, double deviation) {
  return random::normal(deviation == 0 ? Shape{} : shape, deviation, DType::f32, parameters.device())
      .broadcast_to(shape);
}

using detail::initial_weights;

Linear::Linear(Parameters& parameters, const std::string& name, int64_t in, int64_t out, bool with_bias,
               double deviation)
    : weight(parameters.add(name + ".weight", initial_weights(parameters, {out, in}, deviation),
                            Parameters::Kind::linear)),
      bias(with_bias ? parameters.add(name + ".bias", Tensor::zeros({out})) : Var()) {}

Var Linear::operator()(const Var& x, const Var& residual) const {
  if (is_plain()) return linear(x, weight, bias, residual);
  Linear base = *this;
  base.replacement = nullptr;
  return replacement(base, x, residual);
}

Norm::Norm(Parameters& parameters, const std::string& name, int64_t width, const NormOptions& options)
    : options(options),
      weight(parameters.add(name + ".weight", Tensor::full({width}, 1))),
      bias(options.bias && !options.rms ? parameters.add(name + ".bias", Tensor::zeros({width})) : Var()) {}

Var Norm::operator()(const Var& x) const {
  return options.rms ? rms_norm(x, weight, options.epsilon) : layer_norm(x, weight, bias, options.epsilon);
}

std::string detail::layer_name_of(const Var& weight) {
  const std::string& name = weight.origin().leaf->name;
  return name.substr(0, name.rfind('.'));
}

Embedding::Embedding(Parameters& parameters, const std::string& name, int64_t count, int64_t width,
                     double deviation)
    : count(count) {
  const int64_t rows = padded_rows(count);
  const Tensor table = initial_weights(parameters, {rows, width}, deviation);
  if (deviation != 0) table.slice(0, count, rows).fill(0);
  weight = parameters.add(name + ".weight", table, Parameters::Kind::table, rows - count);
}

void Embedding::grow(const Parameters& parameters, int64_t new_count) {
  const int64_t rows = padded_rows(new_count);
  parameters.grow(weight.origin().leaf->name, rows, rows - new_count);
  count = new_count;
}

Var Embedding::operator()(const Tensor& ids) const {
  const Var rows = embedding(weight, ids, count);
  return scale == 1 ? rows : rows * scale;
}

Var Embedding::logits(const Var& x, double softcap) const {
  const Var scores = slice(linear(x, weight), -1, 0, count);
  return softcap == 0 ? scores : softcap * tanh(scores / softcap);
}

Var Embedding::loss(const Var& x, const Tensor& targets, double softcap,
                    const std::optional<ClassSample>& sample) const {
  const Scope scope("head");
  if (sample) return sampled_cross_entropy(x, weight, targets, *sample, softcap);
  return linear_cross_entropy(x, weight, targets, count, softcap);
}

Var Embedding::log_probabilities(const Var& x, const Tensor& targets, double softcap) const {
  const Scope scope("head");
  return linear_log_probabilities(x, weight, targets, count, softcap);
}

Positions::Positions(Parameters& parameters, const std::string& name, const PositionOptions& options)
    : options(options) {
  if (options.kind != PositionKind::learned) return;
  require(options.context >= 1 && options.width >= 1, name, ": learned positions need a context and a width");
  weight = parameters.add(name + ".weight",
                          initial_weights(parameters, {options.context, options.width}, options.deviation));
}

Var Positions::operator()(const Var& x, Pass& pass) const {
  if (options.kind == PositionKind::none) return x;
  require(!weight.defined() || x.dim(1) <= options.context, "Positions: there are ", x.dim(1),
          " tokens, but the context is ", options.context);
  const Tensor positions =
      pass.positions.defined() ? pass.positions.to(x.device()) : Tensor::range(x.dim(1), x.device());
  if (options.kind == PositionKind::learned) return x + embedding(weight, positions);
  pass.rotations = rotary_table(positions, options.head_size, options.theta, x.dtype(), options.scaling);
  if (options.window_theta != 0)
    pass.window_rotations = rotary_table(positions, options.head_size, options.window_theta, x.dtype());
  return x;
}

}  // namespace ft
