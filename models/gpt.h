// Gpt, the decoder-only transformer. Its config covers GPT-2, Llama and related families.
#pragma once

#include <functional>
#include <vector>

#include "flashtape/models/block.h"
#include "flashtape/models/gpt_config.h"
#include "flashtape/models/model.h"

namespace ft {

// A stack of pre-norm blocks. Copies share their parameters.
// Token ids are i32 [B, T], on either device, with T at most the context.
class Gpt : public LanguageModel {
 public:
  // Draws the initial weights from ft::random. With a 16-bit dtype, the master weights stay in f32.
  explicit Gpt(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32);
  // Makes a model to load weights into, without drawing random ones. A `frozen` model has no master weights.
  static Gpt blank(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32,
                   bool frozen = false);
  // Returns a copy with independent parameters, of which the same ones are frozen. The copy of a model that
  // is split over ranks is whole.
  Gpt clone() const;

  Var hidden(const Tensor& ids, const Pass& given) const override;
  Var logits_of(const Var& hidden) const override;
  Var log_probabilities_of(const Var& hidden, const Tensor& targets) const override;
  Var loss(const NamedTensors& batch, const Pass& pass) const override;
  std::optional<KvCacheOptions> cache_layout() const override;
  std::string description() const override;  // the config, as JSON
  std::vector<LayerRef> list_layers() override;
  void grow_vocab(int vocab) override;

  // The mean cross-entropy of predicting `targets` [B, T], with dropout. Negative targets are ignored.
  Var loss(const Tensor& inputs, const Tensor& targets) const;

  const GptConfig& config() const { return config_; }  // as GptConfig::resolved() returns it
  // False if parameters were added or a Linear has a replacement, so that the config alone could not rebuild
  // this model.
  bool is_as_configured() const;
  // Throws, naming `action`, unless it is. Unless `may_be_split`, it also throws if the model is split over
  // ranks.
  void require_as_configured(const char* action, bool may_be_split = false) const;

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
