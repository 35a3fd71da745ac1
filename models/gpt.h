#pragma once

#include <functional>
#include <vector>

#include "flashtape/models/block.h"
#include "flashtape/models/gpt_config.h"
#include "flashtape/models/model.h"

namespace ft {

// The parts of a Pass that say how to read a batch, where that is not as whole sequences from position 0.
struct Reading {
  // Each such token starts a sequence of its own: positions count from it, and attention does not cross it.
  std::optional<int32_t> document_start{};
  Tensor positions{};             // i32 [T] or [B, T], instead of those
  AttentionFunction attention{};  // instead of ft::attention; with documents, it gets packed rows

  Pass pass_for(const Tensor& ids, Device device, bool training) const;
};

// A decoder of pre-norm blocks. Copies share their parameters.
// Token ids are i32 [B, T], on either device, with T at most the context.
class Gpt : public LanguageModel {
 public:
  // Draws the weights from ft::random. With a 16-bit dtype, the master weights stay in f32.
  explicit Gpt(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32);
  // A model to load weights into: nothing is drawn. A `frozen` one has no master weights.
  static Gpt blank(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32,
                   bool frozen = false);
  // The same model with parameters of its own, frozen where these are.
  Gpt clone() const;

  Var hidden(const Tensor& ids, const Pass& given) const override;
  Var logits_of(const Var& hidden) const override;
  Var loss(const NamedTensors& batch, const Pass& pass) const override;
  std::optional<KvCacheOptions> cache_layout() const override;
  std::string description() const override;  // the config, as JSON

  // The mean cross-entropy of predicting `targets`, with dropout. Negative targets do not count.
  Var loss(const Tensor& inputs, const Tensor& targets, const Reading& reading = {}) const;
  // The same without dropout.
  Var evaluation_loss(const Tensor& inputs, const Tensor& targets, const Reading& reading = {}) const;

  const GptConfig& config() const { return config_; }  // resolved
  // Throws, naming the `action`, if parameters were added or a Linear has a replacement: the config alone
  // would then not make this model again.
  void require_as_configured(const char* action) const;

 private:
  Gpt(const GptConfig& c, Parameters empty, double deviation);  // from a resolved config

  GptConfig config_;

 public:
  // The layers, which may be changed. Their weights are drawn in this order.
  Embedding tokens;
  Positions positions;
  Norm final_norm;
  std::vector<Block> blocks;
  Embedding head;  // a copy of `tokens` if the two are tied

 private:
  size_t configured_parameters_ = parameters().entries().size();
};

}  // namespace ft
