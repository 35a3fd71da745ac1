#pragma once

#include <string_view>
#include <vector>

#include "flashtape/models/layers.h"
#include "flashtape/ops/attention/attention.h"

namespace ft {

struct GptConfig {
  int layers = 4;
  int heads = 4;
  int width = 128;
  int context = 64;
  int vocab = 65;
  bool bias = false;  // in the linear layers and norms
  double dropout = 0;
  Backend attention = Backend::fused;

  // "tiny", "small" or "gpt2".
  static GptConfig preset(std::string_view name);
  // Throws if no model has these sizes.
  void validate() const;
};

// GPT-2's architecture: learned positions, pre-norm blocks, GELU, and a head tied to the token embedding.
// Token ids are i32 [B, T], on either device, with T at most the context.
class Gpt {
 public:
  // Draws the weights from ft::random. With a 16-bit dtype, the master weights stay in f32.
  explicit Gpt(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32);

  // The mean cross-entropy of predicting `targets`, with dropout. Negative targets do not count.
  Var loss(const Tensor& inputs, const Tensor& targets) const {
    return loss(inputs, targets, config_.dropout);
  }
  // The same without dropout.
  Var evaluation_loss(const Tensor& inputs, const Tensor& targets) const { return loss(inputs, targets, 0); }
  // [B, T, vocab], without dropout; or with `last_only`, [B, 1, vocab].
  Var logits(const Tensor& inputs, bool last_only = false) const;

  const GptConfig& config() const { return config_; }
  const Parameters& parameters() const { return parameters_; }
  Device device() const { return parameters_.device(); }

 private:
  struct Block {
    LayerNorm attention_norm;
    Linear qkv, attention_out;
    LayerNorm mlp_norm;
    Linear mlp_up, mlp_down;
  };

  static Block make_block(Parameters& parameters, const GptConfig& config, int index);
  Var attend(const Block& block, const Var& x, double drop) const;
  Var features(const Tensor& inputs, double drop) const;
  Var loss(const Tensor& inputs, const Tensor& targets, double drop) const;

  GptConfig config_;
  Parameters parameters_;
  Var tokens_;     // [vocab, width], and then rows of zeros up to a size that multiplies fast
  Var positions_;  // [context, width]
  std::vector<Block> blocks_;
  LayerNorm final_norm_;
};

}  // namespace ft
