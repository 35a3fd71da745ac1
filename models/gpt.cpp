#include "flashtape/models/gpt.h"

#include <cmath>

#include "flashtape/autograd/recompute.h"
#include "flashtape/core/kernel.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/dropout/dropout.h"
#include "flashtape/ops/embedding/embedding.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/rotary/rotary.h"
#include "flashtape/ops/view/view.h"

namespace ft {

Gpt::Gpt(const GptConfig& config, Device device, DType dtype) : Gpt(config, device, dtype, 0.02) {}

Gpt Gpt::blank(const GptConfig& config, Device device, DType dtype) {
  const random::State callers = random::state();
  Gpt model(config, device, dtype, 0);
  random::set_state(callers);
  return model;
}

Gpt::Gpt(const GptConfig& config, Device device, DType dtype, double deviation)
    : config_(config.resolved()),
      parameters_(device, dtype),
      tokens_(make_table("tokens", config.vocab, true, deviation)),
      positions_(config.form == Form::gpt2 ? make_table("positions", config.context, false, deviation)
                                           : Var()),
      final_norm_(make_norm("final_norm")) {
  for (int i = 0; i < config.layers; ++i) blocks_.push_back(make_block(i, deviation));
  head_ = config.tied ? tokens_ : make_table("head", config.vocab, true, deviation);
}

Var Gpt::make_table(const std::string& name, int64_t rows, bool padded, double deviation) {
  const int64_t all = padded ? detail::round_up(rows, rows > 1024 ? 128 : 8) : rows;
  const Tensor table = random::normal({all, config_.width}, deviation, DType::f32, device());
  table.slice(0, rows, all).fill(0);
  return parameters_.add(name + ".weight", table);
}

Norm Gpt::make_norm(const std::string& name) {
  return {parameters_,
          name,
          config_.width,
          {.rms = config_.form == Form::llama, .bias = config_.bias, .epsilon = config_.norm_epsilon}};
}

Gpt::Block Gpt::make_block(int index, double deviation) {
  const GptConfig& c = config_;
  const std::string name = "block" + std::to_string(index);
  // GPT-2's deviation at GPT-2's width, and elsewhere the one that gives activations of the same size.
  // What a layer adds to the residual stream starts smaller the more layers add to it.
  deviation *= std::sqrt(768.0 / c.width);
  const double residual = deviation / std::sqrt(2 * c.layers);
  return {
      make_norm(name + ".attention_norm"),
      {parameters_, name + ".qkv", c.width, (c.heads + 2 * c.kv_heads) * c.head_size, c.bias, deviation},
      {parameters_, name + ".attention_out", c.heads * c.head_size, c.width, c.bias, residual},
      make_norm(name + ".mlp_norm"),
      {parameters_, name + ".mlp_up", c.width, (c.form == Form::llama ? 2 : 1) * c.hidden, c.bias, deviation},
      {parameters_, name + ".mlp_down", c.hidden, c.width, c.bias, residual}};
}

// i32 [T] or [B, T].
Tensor Gpt::positions_of(const Tensor& inputs, Pass& pass) const {
  if (pass.cache != nullptr) return pass.cache->positions();
  if (pass.reading.positions.defined()) return pass.reading.positions.to(device());
  if (!pass.reading.document_start) return Tensor::range(inputs.dim(1), device());
  std::vector<int32_t> positions, starts;
  for (int32_t at = 0; const int32_t id : inputs.to_vector<int32_t>()) {
    if (id == pass.reading.document_start || at % inputs.dim(1) == 0) starts.push_back(at);
    positions.push_back(at++ - starts.back());
  }
  starts.push_back(static_cast<int32_t>(positions.size()));
  pass.documents.emplace(starts, device());
  return Tensor::from(positions, inputs.shape(), device());
}

// [B, T] to [B, T, C]. GPT-2 adds positions here; Llama turns q and k by them in every block.
Var Gpt::embed(const Tensor& inputs, Pass& pass) const {
  Var x = embedding(tokens_, inputs, config_.vocab);
  const Tensor positions = positions_of(inputs, pass);
  if (config_.form == Form::gpt2) return x + embedding(positions_, positions);
  pass.rotations = rotary_table(positions, config_.head_size, config_.rope_theta, x.dtype());
  return x;
}

// [B, T, C] to [B, T, H D].
Var Gpt::attend(int layer, const Var& x, const Pass& pass) const {
  const Block& block = blocks_[layer];
  const int64_t b = x.dim(0), t = x.dim(1), heads = config_.heads, kv_heads = config_.kv_heads,
                d = config_.head_size;
  const auto normalize = [&block](const Var& in) { return block.attention_norm(in); };
  const auto project = [=, &block, rotations = pass.rotations](const Var& in) {
    const Var out = reshape(block.qkv(in), {b, t, heads + 2 * kv_heads, d});
    return rotations.defined() ? rotate(out, rotations, heads + kv_heads) : out;
  };
  Var qkv = config_.recompute == Recompute::qkv ? rebuildable(project, rebuildable(normalize, x))
                                                : project(normalize(x));
  if (pass.documents) qkv = reshape(qkv, qkv.shape().without(0).with(0, b * t));

  const AttentionOptions options{.causal = Causal::bottom_right,
                                 .dropout = pass.dropout,
                                 .backend = config_.attention,
                                 .query_sequences = pass.documents,
                                 .key_sequences = pass.documents};
  const auto q = [&] { return slice(qkv, 2, 0, heads); };
  const auto k = [&] { return slice(qkv, 2, heads, heads + kv_heads); };
  const auto v = [&] { return slice(qkv, 2, heads + kv_heads, heads + 2 * kv_heads); };
  const Var o = pass.cache != nullptr
                    ? pass.cache->attend(layer, q().value(), k().value(), v().value(), options)
                : pass.reading.attention ? pass.reading.attention(q(), k(), v(), options)
                                         : packed_attention(qkv, kv_heads, options);
  return reshape(o, {b, t, heads * d});
}

// [B, T, C] to the same, plus `residual` if there is one.
Var Gpt::feed_forward(const Block& block, const Var& x, const Var& residual) const {
  const Linear &up = block.mlp_up, &down = block.mlp_down;
  if (config_.form == Form::llama) return down(swiglu(up(block.mlp_norm(x))), residual);
  if (config_.erf_gelu) return down(gelu_erf(up(block.mlp_norm(x))), residual);
  return gelu_mlp(block.mlp_norm(x), up.weight, up.bias, down.weight, down.bias, residual);
}

Var Gpt::run_block(int layer, const Var& input, const Pass& pass) const {
  const Block& block = blocks_[layer];
  // stream + dropout(branch), with the addition done by whichever of the two comes last.
  const auto add_to = [&](const Var& stream, const auto& branch) {
    return pass.dropout == 0 ? branch(stream) : dropout(branch(Var()), pass.dropout, stream);
  };
  const Var x =
      add_to(input, [&](const Var& plus) { return block.attention_out(attend(layer, input, pass), plus); });
  const Scope scope("mlp");
  return add_to(x, [&](const Var& plus) { return feed_forward(block, x, plus); });
}

// [B, T] to [B, T, C].
Var Gpt::features(const Tensor& inputs, Pass pass) const {
  require(inputs.rank() == 2 && inputs.dim(1) <= config_.context, "GPT: expected ids [B, T] with T at most ",
          config_.context, ", got ", inputs);
  Var x = dropout(embed(inputs, pass), pass.dropout);
  for (int layer = 0; layer < config_.layers; ++layer) {
    const Scope scope("block" + std::to_string(layer));
    const auto block = [this, layer, pass](const Var& in) { return run_block(layer, in, pass); };
    x = config_.recompute == Recompute::block ? checkpoint(block, x) : block(x);
  }
  return final_norm_(x);
}

Var Gpt::mean_loss(const Tensor& inputs, const Tensor& targets, const Pass& pass) const {
  const Var x = features(inputs, pass);
  const Scope scope("head");
  return linear_cross_entropy(x, head_, targets, config_.vocab);
}

Var Gpt::loss(const Tensor& inputs, const Tensor& targets, const Reading& reading) const {
  return mean_loss(inputs, targets, {config_.dropout, reading});
}

Var Gpt::evaluation_loss(const Tensor& inputs, const Tensor& targets, const Reading& reading) const {
  return mean_loss(inputs, targets, {0, reading});
}

Var Gpt::logits(const Tensor& inputs, bool last_only, const Pass& pass) const {
  const Var x = features(inputs, pass);
  return slice(linear(last_only ? slice(x, 1, x.dim(1) - 1, x.dim(1)) : x, head_), -1, 0, config_.vocab);
}

Var Gpt::logits(const Tensor& inputs, bool last_only) const { return logits(inputs, last_only, {}); }

KvCacheOptions Gpt::cache_options(int sequences) const {
  return {.layers = config_.layers,
          .sequences = sequences,
          .kv_heads = config_.kv_heads,
          .dim = config_.head_size,
          .capacity = config_.context,
          .dtype = parameters_.dtype(),
          .device = device()};
}

Tensor Gpt::next_logits(const Tensor& inputs, KvCache& cache, const std::vector<int>& sequences) const {
  require(inputs.rank() == 2 && inputs.dim(0) == std::ssize(sequences) &&
              cache.options().capacity <= config_.context,
          "GPT: expected ids [", sequences.size(), ", T] and a cache of at most ", config_.context,
          " tokens, got ", inputs, " and ", cache.options().capacity);
  cache.extend(sequences, static_cast<int>(inputs.dim(1)));
  return logits(inputs, true, {.cache = &cache}).value().select(1, 0);
}

}  // namespace ft
