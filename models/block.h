// A transformer's layers: Attention, Mlp and Block. Each maps x [B, T, C] to the same shape, where C is the
// width. add_to(stream, x, pass) returns stream + layer(x), with the residual addition fused into the layer's
// last matrix product or its dropout. With a `norm`, it returns stream + layer(norm(x)), and a decoding step
// fuses that into the first product.
#pragma once

#include "flashtape/models/layers.h"

namespace ft {

struct AttentionLayerOptions {
  int64_t width = 0, heads = 0;
  int64_t kv_heads = 0;   // 0 means the same as `heads`
  int64_t head_size = 0;  // 0 means width / heads
  Causal causal = Causal::bottom_right;
  Window window{};
  bool qkv_bias = false, out_bias = false;
  std::optional<NormOptions> qk_norm{};  // a norm on each head of q and of k, before RoPE
  double dropout = 0;                    // on the attention probabilities, and on the output
  // The standard deviations of the initial weights of the QKV projection and of the output projection.
  double deviation = 0.02, out_deviation = 0.02;
  std::optional<double> scale{};          // the scale of the scores; by default, 1 / sqrt(head size)
  std::optional<NormOptions> out_norm{};  // a norm on the output, before the residual addition
  Pattern pattern{};                      // takes the place of `causal`
  int64_t value_size = 0;                 // v's head size; 0 means head_size
  bool sinks = false;                     // a learned sink for each head
  // If this is not 0, each head learns a bias for each distance up to this one, in each direction. Keys that
  // are further away use the bias for this distance.
  int64_t relative_reach = 0;
};

// Self-attention. Its parameters are NAME.qkv, NAME.attention_out, NAME.q_norm, NAME.k_norm,
// NAME.attention_out_norm, NAME.sinks and NAME.relative_bias.
struct Attention {
  // `layer` is the index, from 0, among the model's Attention layers. It selects the layer in a KV cache.
  Attention(Parameters& parameters, const std::string& name, int layer, const AttentionLayerOptions& given);
  Var operator()(const Var& x, const Pass& pass) const { return add_to({}, x, pass); }
  Var add_to(const Var& stream, const Var& x, const Pass& pass, const Norm* norm = nullptr) const;
  // Projects x to the heads of q, then k, then v: [B, T, Hq + 2 Hkv, D], with any QK-norm and RoPE applied.
  // `rotations` is RoPE's table, or undefined for no RoPE. If the two head sizes differ, zeros pad the
  // smaller.
  Var heads(const Var& x, const Tensor& rotations) const;
  std::vector<int64_t> qkv_sizes() const;  // how many of the projection's outputs are q's, k's and v's
  // Returns the options of a KV cache for `layers` layers like this one, and `capacity` tokens.
  KvCacheOptions cache_layout(int layers, int capacity) const;

  int layer;
  AttentionLayerOptions options;  // with kv_heads and the head sizes filled in
  Linear qkv, out;
  std::optional<Norm> q_norm, k_norm, out_norm;
  Var sinks, relative_bias;
};

enum class ActivationKind : uint8_t { gelu, gelu_erf, relu_squared, swiglu, geglu };

// A gated activation has two inputs for each hidden unit: silu(gate) * up, or gelu(gate) * up.
inline bool is_gated(ActivationKind kind) {
  return kind == ActivationKind::swiglu || kind == ActivationKind::geglu;
}

// Applies the op of that name. A gated one halves the last dimension.
Var activate(ActivationKind kind, const Var& x);

struct MlpOptions {
  int64_t width = 0;
  int64_t hidden = 0;  // the hidden size; 0 means 4 x width
  ActivationKind activation = ActivationKind::gelu;
  bool bias = false;
  double dropout = 0;  // on the output
  // The standard deviations of the initial weights of the up projection and of the down projection.
  double deviation = 0.02, out_deviation = 0.02;
  std::optional<NormOptions> out_norm{};  // a norm on the output, before the residual addition
};

// The feed-forward layer, for x [..., C]. Its parameters are NAME.mlp_up, NAME.mlp_down and
// NAME.mlp_out_norm.
struct Mlp {
  Mlp(Parameters& parameters, const std::string& name, const MlpOptions& given);
  Var operator()(const Var& x, const Pass& pass) const { return add_to({}, x, pass); }
  Var add_to(const Var& stream, const Var& x, const Pass& pass, const Norm* norm = nullptr) const;

  MlpOptions options;
  Linear up, down;
  std::optional<Norm> out_norm;
};

struct BlockOptions {
  AttentionLayerOptions attention;
  MlpOptions mlp;
  NormOptions norm{};
};

// A pre-norm transformer block. Its parameters' names start with "block" and `layer`, as in "block0.".
struct Block {
  Block(Parameters& parameters, int layer, const BlockOptions& options);
  Var operator()(Var x, const Pass& pass) const;

  std::string name;
  Norm attention_norm;
  Attention attention;
  Norm mlp_norm;
  Mlp mlp;
};

// Passes x through each block in turn, with recomputation if the pass asks for it. The blocks may be of any
// type that can be called as block(x, pass, more...), where `more` are further Vars.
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
