#include "flashtape/models/block.h"

#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/dropout/dropout.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/matmul/normed_linear.h"
#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

// stream + dropout(norm(branch)). `branch(residual)` adds the residual in its last product, which serves if
// there is neither a norm nor dropout.
template <class Branch>
Var add_branch(const Var& stream, const std::optional<Norm>& norm, double probability, const Branch& branch) {
  if (!norm && probability == 0) return branch(stream);
  const Var result = branch(Var());
  return dropout(norm ? (*norm)(result) : result, probability, stream);
}

AttentionLayerOptions with_sizes(const std::string& name, AttentionLayerOptions options) {
  require(options.width >= 1 && options.heads >= 1, name, ": attention needs a width and a number of heads");
  require(options.head_size != 0 || options.width % options.heads == 0, name, ": ", options.heads,
          " heads do not divide the width, ", options.width);
  if (options.kv_heads == 0) options.kv_heads = options.heads;
  if (options.head_size == 0) options.head_size = options.width / options.heads;
  if (options.value_size == 0) options.value_size = options.head_size;
  require(options.value_size >= 1 && options.relative_reach >= 0, name,
          ": head_size, value_size and relative_reach cannot be negative");
  require(options.value_size == options.head_size || options.value_size <= 256, name,
          ": value_size can be at most 256, got ", options.value_size);
  return options;
}

int64_t packed_size(const AttentionLayerOptions& options) {
  return std::max(options.head_size, options.value_size);
}

// Attention::heads() if v has a size of its own.
Var padded_heads(const Attention& layer, const Var& x, const Tensor& rotations) {
  const AttentionLayerOptions& options = layer.options;
  const auto heads_of = [&](const Var& part, int64_t count, const std::optional<Norm>& norm,
                            const Tensor& turns) {
    Var heads = reshape(part, {x.dim(0), x.dim(1), count, part.dim(2) / count});
    if (norm) heads = (*norm)(heads);
    if (turns.defined()) heads = rotate(heads, turns, count);
    return heads.dim(3) == packed_size(options) ? heads
                                                : pad(heads, 3, 0, packed_size(options) - heads.dim(3));
  };
  const std::vector<Var> parts = split(layer.qkv(x), layer.qkv_sizes(), 2);
  return concat({heads_of(parts[0], options.heads, layer.q_norm, rotations),
                 heads_of(parts[1], options.kv_heads, layer.k_norm, rotations),
                 heads_of(parts[2], options.kv_heads, {}, {})},
                2);
}

static_assert(static_cast<detail::MlpKind>(ActivationKind::relu_squared) == detail::MlpKind::relu_squared &&
              static_cast<detail::MlpKind>(ActivationKind::geglu) == detail::MlpKind::geglu);

// Both layers as one op, if that takes x.
std::optional<detail::NormedLinear> joined(const Norm* norm, const Linear& layer, const Var& x,
                                           const Pass& pass) {
  if (pass.training || norm == nullptr || !norm->options.rms || !layer.is_plain()) return std::nullopt;
  const detail::NormedLinear both{norm->weight, norm->options.epsilon, layer.weight, layer.bias};
  return both.takes(x) ? std::optional(both) : std::nullopt;
}

// Both norms, if RoPE's ops can apply them too.
QkNorm qk_norm_of(const Attention& layer) {
  const std::optional<Norm>&q = layer.q_norm, &k = layer.k_norm;
  const bool can_join =
      q && k && q->options.rms && k->options.rms && q->options.epsilon == k->options.epsilon;
  return can_join ? QkNorm{q->weight, k->weight, q->options.epsilon} : QkNorm();
}

bool rotates_in_one_pass(const Attention& layer, const Tensor& rotations) {
  return rotations.defined() && can_norm_and_rotate(layer.options.head_size) &&
         (layer.q_norm && layer.k_norm) == qk_norm_of(layer).q_weight.defined();
}

// Attention::heads() from the projection's result.
Var finish_heads(const Attention& layer, const Var& qkv, const Tensor& rotations) {
  const AttentionLayerOptions& options = layer.options;
  Var all = reshape(qkv, {qkv.dim(0), qkv.dim(1), options.heads + 2 * options.kv_heads, options.head_size});
  if (layer.q_norm && layer.k_norm) {
    if (const QkNorm norm = qk_norm_of(layer); rotates_in_one_pass(layer, rotations))
      return rms_norm_and_rotate(all, options.kv_heads, norm.q_weight, norm.k_weight, rotations,
                                 norm.epsilon);
    const std::vector<Var> parts = split(all, {options.heads, options.kv_heads, options.kv_heads}, 2);
    all = concat({(*layer.q_norm)(parts[0]), (*layer.k_norm)(parts[1]), parts[2]}, 2);
  }
  return rotations.defined() ? rotate(all, rotations, options.heads + options.kv_heads) : all;
}

Var heads_after_norm(const Attention& layer, const Norm* norm, const Var& x, const Pass& pass) {
  const AttentionLayerOptions& options = layer.options;
  const Tensor& rotations = pass.rotations_for(options.window);
  if (const auto both = joined(norm, layer.qkv, x, pass); both && options.value_size == options.head_size) {
    if (layer.q_norm || !rotates_in_one_pass(layer, rotations))
      return finish_heads(layer, (*both)(x), rotations);
    return finish_heads(layer, both->rotated(x, rotations, options.heads + options.kv_heads), {});
  }
  const auto project = [layer, rotations](const Var& in) { return layer.heads(in, rotations); };
  return pass.toward_qkv(project, norm != nullptr ? pass.toward_qkv(*norm, x) : x);
}

AttentionOptions options_of_call(const Attention& layer, const Pass& pass) {
  const AttentionLayerOptions& given = layer.options;
  AttentionOptions options{.causal = given.pattern.defined() ? Causal::none : given.causal,
                           .scale = given.scale,
                           .window = given.window,
                           .pattern = given.pattern,
                           .relative_bias = layer.relative_bias,
                           .sinks = layer.sinks,
                           .dropout = pass.dropout(given.dropout),
                           .backend = pass.attention.value_or(Backend::fused)};
  if (given.relative_reach > 0) options.relative_centre = given.relative_reach;
  if (!given.scale && given.value_size > given.head_size) options.scale = 1 / std::sqrt(given.head_size);
  return options;
}

// From attention's result to [B, T, Hq x Dv], without any padding of the heads. `input` is [B, T, C].
Var join_heads(Var o, const Shape& input, const AttentionLayerOptions& options) {
  if (options.value_size < options.head_size)
    o = slice(reshape(o, {input[0], input[1], options.heads, options.head_size}), 3, 0, options.value_size);
  return reshape(o, input.with(2, options.heads * options.value_size));
}

MlpOptions with_sizes(const std::string& name, MlpOptions options) {
  require(options.width >= 1, name, ": an MLP needs a width");
  if (options.hidden == 0) options.hidden = 4 * options.width;
  return options;
}

// The op that does a whole MLP with this activation.
auto fused_mlp_for(ActivationKind kind) -> decltype(&gelu_mlp) {
  switch (kind) {
    case ActivationKind::gelu: return gelu_mlp;
    case ActivationKind::relu_squared: return relu_squared_mlp;
    case ActivationKind::gelu_erf: return gelu_erf_mlp;
    case ActivationKind::geglu: return geglu_mlp;
    default: return swiglu_mlp;
  }
}

}  // namespace

Var activate(ActivationKind kind, const Var& x) {
  switch (kind) {
    case ActivationKind::gelu: return gelu(x);
    case ActivationKind::gelu_erf: return gelu_erf(x);
    case ActivationKind::relu_squared: return relu_squared(x);
    case ActivationKind::geglu: return geglu(x);
    default: return swiglu(x);
  }
}

Var Block::operator()(Var x, const Pass& pass) const {
  x = attention.add_to(x, x, pass, &attention_norm);
  return mlp.add_to(x, x, pass, &mlp_norm);
}

Var Attention::add_to(const Var& stream, const Var& x, const Pass& pass, const Norm* norm) const {
  require(x.rank() == 3, "Attention: expected x [B, T, C], got ", x.value());
  const AttentionOptions rules = options_of_call(*this, pass);
  const Var o = pass.attend(layer, heads_after_norm(*this, norm, x, pass), options.kv_heads, rules);
  const Var heads = join_heads(o, x.shape(), options);
  return add_branch(stream, out_norm, rules.dropout,
                    [&](const Var& residual) { return out(heads, residual); });
}

Var Attention::heads(const Var& x, const Tensor& rotations) const {
  if (options.value_size != options.head_size) return padded_heads(*this, x, rotations);
  if (qkv.is_plain() && rotates_in_one_pass(*this, rotations))
    return linear_and_rotate(x, qkv.weight, qkv.bias, options.kv_heads, rotations, qk_norm_of(*this));
  return finish_heads(*this, qkv(x), rotations);
}

Var Mlp::add_to(const Var& stream, const Var& x, const Pass& pass, const Norm* norm) const {
  const std::optional<detail::NormedLinear> both = joined(norm, up, x, pass);
  const Var input = norm != nullptr && !both ? (*norm)(x) : x;
  const Scope scope("mlp");
  return add_branch(stream, out_norm, pass.dropout(options.dropout), [&](const Var& residual) {
    if (both) return down((*both)(input, static_cast<detail::MlpKind>(options.activation)), residual);
    if (up.is_plain() && down.is_plain())
      return fused_mlp_for(options.activation)(input, up.weight, up.bias, down.weight, down.bias, residual);
    const auto activation = [kind = options.activation](const Var& z) { return activate(kind, z); };
    // A frozen weight needs no input for its gradient, and an adapter on it too little to be worth keeping.
    const bool is_adapted = !down.is_plain() && !down.weight.requires_grad();
    return down(is_adapted ? rebuildable(activation, up(input)) : activation(up(input)), residual);
  });
}

Attention::Attention(Parameters& parameters, const std::string& name, int layer,
                     const AttentionLayerOptions& given)
    : layer(layer),
      options(with_sizes(name, given)),
      qkv(parameters, name + ".qkv", options.width, qkv_sizes()[0] + qkv_sizes()[1] + qkv_sizes()[2],
          options.qkv_bias, options.deviation),
      out(parameters, name + ".attention_out", options.heads * options.value_size, options.width,
          options.out_bias, options.out_deviation) {
  if (given.out_norm)
    out_norm.emplace(parameters, name + ".attention_out_norm", options.width, *given.out_norm);
  const auto zeros = [&](const char* suffix, const Shape& shape) {
    return parameters.add(name + suffix, Tensor::zeros(shape), Parameters::Kind::vector);
  };
  if (options.sinks) sinks = zeros(".sinks", {options.heads});
  if (options.relative_reach > 0)
    relative_bias = zeros(".relative_bias", {options.heads, 2 * options.relative_reach + 1});
  if (!given.qk_norm) return;
  q_norm.emplace(parameters, name + ".q_norm", options.head_size, *given.qk_norm);
  k_norm.emplace(parameters, name + ".k_norm", options.head_size, *given.qk_norm);
}

std::vector<int64_t> Attention::qkv_sizes() const {
  return {options.heads * options.head_size, options.kv_heads * options.head_size,
          options.kv_heads * options.value_size};
}

KvCacheOptions Attention::cache_layout(int layers, int capacity) const {
  return {.layers = layers,
          .kv_heads = static_cast<int>(options.kv_heads),
          .dim = static_cast<int>(packed_size(options)),
          .capacity = capacity,
          .dtype = qkv.weight.dtype(),
          .device = qkv.weight.device()};
}

// With a gated activation, the first layer gives the gates and then what they multiply.
Mlp::Mlp(Parameters& parameters, const std::string& name, const MlpOptions& given)
    : options(with_sizes(name, given)),
      up(parameters, name + ".mlp_up", options.width, (is_gated(options.activation) ? 2 : 1) * options.hidden,
         options.bias, options.deviation),
      down(parameters, name + ".mlp_down", options.hidden, options.width, options.bias,
           options.out_deviation) {
  if (given.out_norm) out_norm.emplace(parameters, name + ".mlp_out_norm", options.width, *given.out_norm);
}

Block::Block(Parameters& parameters, int layer, const BlockOptions& options)
    : name("block" + std::to_string(layer)),
      attention_norm(parameters, name + ".attention_norm", options.attention.width, options.norm),
      attention(parameters, name, layer, options.attention),
      mlp_norm(parameters, name + ".mlp_norm", options.mlp.width, options.norm),
      mlp(parameters, name, options.mlp) {}

}  // namespace ft
