// A transformer's layers. Each takes x [B, T, C] and gives the same shape. Its add_to returns stream +
// layer(x), where the layer's last product, or its dropout, does the addition as it writes.
#pragma once

#include "flashtape/models/layers.h"

namespace ft {

struct AttentionLayerOptions {
  int64_t width = 0, heads = 0;
  int64_t kv_heads = 0;   // 0 is as many as heads
  int64_t head_size = 0;  // 0 is width / heads
  Causal causal = Causal::bottom_right;
  Window window{};
  bool qkv_bias = false, out_bias = false;
  std::optional<NormOptions> qk_norm{};  // on each head of q and of k, before RoPE
  double dropout = 0;                    // on the probabilities, and on the result
  double deviation = 0.02, out_deviation = 0.02;
  std::optional<double> scale{};          // of the scores; by default, 1 / sqrt(head size)
  std::optional<NormOptions> out_norm{};  // on the result, before it joins the stream
};

// Self-attention. Its parameters are NAME.qkv, NAME.attention_out, NAME.q_norm, NAME.k_norm and
// NAME.attention_out_norm.
struct Attention {
  // `layer` tells a model's Attention layers apart, as in a KV cache. They count from 0.
  Attention(Parameters& parameters, const std::string& name, int layer, const AttentionLayerOptions& given);
  Var operator()(const Var& x, const Pass& pass) const { return add_to({}, x, pass); }
  Var add_to(const Var& stream, const Var& x, const Pass& pass) const;
  // The heads of q, then k, then v: [B, T, Hq + 2 Hkv, D]. `rotations` is RoPE's table, or undefined.
  Var heads(const Var& x, const Tensor& rotations) const;
  // For a KV cache that serves this many layers like this one.
  KvCacheOptions cache_layout(int layers, int capacity) const;

  int layer;
  AttentionLayerOptions options;  // with each 0 replaced by what it stands for
  Linear qkv, out;
  std::optional<Norm> q_norm, k_norm, out_norm;
};

enum class ActivationKind : uint8_t { gelu, gelu_erf, relu_squared, swiglu, geglu };

// A gated activation takes two values for each hidden unit: silu(gate) * up, or gelu(gate) * up.
inline bool is_gated(ActivationKind kind) {
  return kind == ActivationKind::swiglu || kind == ActivationKind::geglu;
}

struct MlpOptions {
  int64_t width = 0;
  int64_t hidden = 0;  // 0 is 4 x width
  ActivationKind activation = ActivationKind::gelu;
  bool bias = false;
  double dropout = 0;  // on the result
  double deviation = 0.02, out_deviation = 0.02;
  std::optional<NormOptions> out_norm{};  // on the result, before it joins the stream
};

// Its parameters are NAME.mlp_up, NAME.mlp_down and NAME.mlp_out_norm. It takes x [..., C].
struct Mlp {
  Mlp(Parameters& parameters, const std::string& name, const MlpOptions& given);
  Var operator()(const Var& x, const Pass& pass) const { return add_to({}, x, pass); }
  Var add_to(const Var& stream, const Var& x, const Pass& pass) const;

  MlpOptions options;
  Linear up, down;
  std::optional<Norm> out_norm;
};

struct BlockOptions {
  AttentionLayerOptions attention;
  MlpOptions mlp;
  NormOptions norm{};
};

// A pre-norm block. Its parameters' names start with "block" and its number.
struct Block {
  Block(Parameters& parameters, int layer, const BlockOptions& options);
  Var operator()(Var x, const Pass& pass) const;

  std::string name;
  Norm attention_norm;
  Attention attention;
  Norm mlp_norm;
  Mlp mlp;
};

// Passes x through each of the blocks, which may be of any type that is called as Block is. Any `more`
// Vars follow the pass in each call.
template <class AnyBlock, class... More>
Var run_blocks(const std::vector<AnyBlock>& blocks, Var x, const Pass& pass, const More&... more) {
  for (int layer = 0; const AnyBlock& block : blocks) {
    const Scope scope("block" + std::to_string(layer));
    if (pass.recompute == Recompute::block) {
      x = checkpoint(
          [block, pass](const Var& input, const auto&... rest) { return block(input, pass, rest...); }, x,
          more...);
    } else {
      x = block(x, pass, more...);
    }
    if (pass.on_hidden) pass.on_hidden(layer, x);
    ++layer;
  }
  return x;
}

}  // namespace ft
