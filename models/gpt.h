#pragma once

#include <functional>
#include <vector>

#include "flashtape/models/gpt_config.h"
#include "flashtape/models/layers.h"
#include "flashtape/ops/kv_cache/kv_cache.h"

namespace ft {

// How a model reads a batch, where that is not as whole sequences from position 0.
struct Reading {
  // Each such token starts a sequence of its own: positions count from it, and attention does not cross it.
  std::optional<int32_t> document_start{};
  Tensor positions{};  // i32 [T] or [B, T]
  // Instead of ft::attention.
  std::function<Var(const Var& q, const Var& k, const Var& v, const AttentionOptions&)> attention{};
};

// A decoder of pre-norm blocks, in GPT-2's form or Llama's. Copies share their parameters.
// Token ids are i32 [B, T], on either device, with T at most the context.
class Gpt {
 public:
  // Draws the weights from ft::random. With a 16-bit dtype, the master weights stay in f32.
  explicit Gpt(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32);
  // A model to load weights into: nothing is drawn.
  static Gpt blank(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32);

  // The mean cross-entropy of predicting `targets`, with dropout. Negative targets do not count.
  Var loss(const Tensor& inputs, const Tensor& targets, const Reading& reading = {}) const;
  // The same without dropout.
  Var evaluation_loss(const Tensor& inputs, const Tensor& targets, const Reading& reading = {}) const;
  // [B, T, vocab], without dropout; or with `last_only`, [B, 1, vocab].
  Var logits(const Tensor& inputs, bool last_only = false) const;

  // The options of a cache that fits this model. Its capacity, the context, may be lowered.
  KvCacheOptions cache_options(int sequences = 1) const;
  // Appends each row of `inputs` to one of the cache's `sequences`, and returns what comes next: [B, vocab].
  Tensor next_logits(const Tensor& inputs, KvCache& cache, const std::vector<int>& sequences = {0}) const;

  const GptConfig& config() const { return config_; }  // resolved
  const Parameters& parameters() const { return parameters_; }
  Device device() const { return parameters_.device(); }

 private:
  struct Block {
    Norm attention_norm;
    Linear qkv, attention_out;
    Norm mlp_norm;
    Linear mlp_up, mlp_down;
  };

  // What the blocks of one forward pass share.
  struct Pass {
    double dropout = 0;
    Reading reading{};
    KvCache* cache = nullptr;
    std::optional<Sequences> documents{};
    Tensor rotations{};
  };

  Gpt(const GptConfig& config, Device device, DType dtype, double deviation);
  Var make_table(const std::string& name, int64_t rows, bool padded, double deviation);
  Norm make_norm(const std::string& name);
  Block make_block(int index, double deviation);

  Tensor positions_of(const Tensor& inputs, Pass& pass) const;
  Var embed(const Tensor& inputs, Pass& pass) const;
  Var attend(int layer, const Var& x, const Pass& pass) const;
  Var feed_forward(const Block& block, const Var& x, const Var& residual) const;
  Var run_block(int layer, const Var& input, const Pass& pass) const;
  Var features(const Tensor& inputs, Pass pass) const;
  Var logits(const Tensor& inputs, bool last_only, const Pass& pass) const;
  Var mean_loss(const Tensor& inputs, const Tensor& targets, const Pass& pass) const;

  GptConfig config_;
  Parameters parameters_;
  Var tokens_;     // [vocab, width], and then rows of zeros up to a size that multiplies fast
  Var positions_;  // [context, width], in GPT-2's form
  Norm final_norm_;
  std::vector<Block> blocks_;
  Var head_;  // like tokens_, or the same
};

}  // namespace ft
