#include "flashtape/models/gpt.h"

#include <cmath>

#include "flashtape/core/kernel.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/dropout/dropout.h"
#include "flashtape/ops/embedding/embedding.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

constexpr double kDeviation = 0.02;

const GptConfig& validated(const GptConfig& config) {
  config.validate();
  return config;
}

// `rows` random rows, then zeros up to a multiple of `multiple`.
Tensor initial_table(int64_t rows, int64_t multiple, int64_t width, Device device) {
  Tensor table = Tensor::zeros({detail::round_up(rows, multiple), width}, DType::f32, device);
  table.slice(0, 0, rows).copy_from(random::normal({rows, width}, kDeviation, DType::f32, device));
  return table;
}

}  // namespace

GptConfig GptConfig::preset(std::string_view name) {
  if (name == "tiny") return {};
  if (name == "small") return {.layers = 6, .heads = 6, .width = 384, .context = 256, .dropout = 0.2};
  require(name == "gpt2", "unknown preset '", name, "': expected tiny, small or gpt2");
  return {.layers = 12, .heads = 12, .width = 768, .context = 1024, .vocab = 50257, .bias = true};
}

void GptConfig::validate() const {
  const auto check = [](const char* name, int size, int most) {
    require(1 <= size && size <= most, "GPT: ", name, " must be from 1 to ", most, ", got ", size);
  };
  check("layers", layers, 1024);
  check("heads", heads, 1024);
  check("width", width, 1 << 16);
  check("context", context, 1 << 24);
  check("vocab", vocab, 1 << 24);
  require(width % heads == 0, "GPT: ", heads, " heads do not divide the width, ", width);
  check("the head size (width / heads)", width / heads, 256);
  require(0 <= dropout && dropout < 1, "GPT: dropout must be in [0, 1), got ", dropout);
}

Gpt::Gpt(const GptConfig& config, Device device, DType dtype)
    : config_(validated(config)),
      parameters_(device, dtype),
      tokens_(parameters_.add(
          "tokens.weight", initial_table(config.vocab, config.vocab > 1024 ? 128 : 8, config.width, device))),
      positions_(parameters_.add("positions.weight", initial_table(config.context, 1, config.width, device))),
      final_norm_(parameters_, "final_norm", config.width, config.bias) {
  for (int i = 0; i < config.layers; ++i) blocks_.push_back(make_block(parameters_, config, i));
}

Gpt::Block Gpt::make_block(Parameters& parameters, const GptConfig& config, int index) {
  const std::string name = "block" + std::to_string(index);
  const int64_t c = config.width;
  // GPT-2's deviation at GPT-2's width, and elsewhere the one that gives activations of the same size.
  // What a layer adds to the residual stream starts smaller the more layers add to it.
  const double deviation = kDeviation * std::sqrt(768.0 / config.width);
  const double residual = deviation / std::sqrt(2 * config.layers);
  return {{parameters, name + ".attention_norm", c, config.bias},
          {parameters, name + ".qkv", c, 3 * c, config.bias, deviation},
          {parameters, name + ".attention_out", c, c, config.bias, residual},
          {parameters, name + ".mlp_norm", c, config.bias},
          {parameters, name + ".mlp_up", c, 4 * c, config.bias, deviation},
          {parameters, name + ".mlp_down", 4 * c, c, config.bias, residual}};
}

// x is [B, T, C].
Var Gpt::attend(const Block& block, const Var& x, double drop) const {
  const int64_t heads = config_.heads;
  const Var qkv = reshape(block.qkv(x), {x.dim(0), x.dim(1), 3 * heads, x.dim(2) / heads});  // [B, T, 3H, D]
  const Var o = packed_attention(
      qkv, heads, {.causal = Causal::bottom_right, .dropout = drop, .backend = config_.attention});
  return block.attention_out(reshape(o, x.shape()));
}

// [B, T] to [B, T, C].
Var Gpt::features(const Tensor& inputs, double drop) const {
  require(inputs.rank() == 2 && inputs.dim(1) <= config_.context, "GPT: expected ids [B, T] with T at most ",
          config_.context, ", got ", inputs);
  Var x = dropout(embedding(tokens_, inputs) + slice(positions_, 0, 0, inputs.dim(1)), drop);
  for (int index = 0; const Block& block : blocks_) {
    const Scope scope("block" + std::to_string(index++));
    x = x + dropout(attend(block, block.attention_norm(x), drop), drop);
    const Scope mlp("mlp");
    x = x + dropout(block.mlp_down(gelu(block.mlp_up(block.mlp_norm(x)))), drop);
  }
  return final_norm_(x);
}

Var Gpt::loss(const Tensor& inputs, const Tensor& targets, double drop) const {
  const Var x = features(inputs, drop);
  const Scope scope("head");
  return cross_entropy(linear(x, tokens_), targets, config_.vocab);
}

Var Gpt::logits(const Tensor& inputs, bool last_only) const {
  const Var x = features(inputs, 0);
  return slice(linear(last_only ? slice(x, 1, x.dim(1) - 1, x.dim(1)) : x, tokens_), -1, 0, config_.vocab);
}

}  // namespace ft
