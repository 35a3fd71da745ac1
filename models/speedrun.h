// The model of `--preset speedrun`: a decoder with additions that help it reach a given loss sooner, which
// docs/recipes.md lists. It is built from the public layers. No other program knows this architecture, so it
// cannot be exported.
#pragma once

#include "flashtape/models/gpt_config.h"
#include "flashtape/models/model.h"
#include "flashtape/ops/index/look_back.h"

namespace ft {

// Its sizes, activation, sliding windows and dropout come from a GptConfig, which must have Form::llama,
// QK-norm and no biases. Its `ngrams` must divide the width evenly. Copies share their parameters.
class Speedrun : public LanguageModel {
 public:
  // Draws the weights from ft::random.
  explicit Speedrun(const GptConfig& config, Device device = Device::cpu, DType dtype = DType::f32);

  Var hidden(const Tensor& ids, const Pass& given) const override;
  Var logits_of(const Var& hidden) const override;
  Var log_probabilities_of(const Var& hidden, const Tensor& targets) const override;
  Var loss(const NamedTensors& batch, const Pass& pass) const override;
  std::optional<KvCacheOptions> cache_layout() const override;
  std::string description() const override;
  std::vector<LayerRef> list_layers() override;
  void split_over(const Group& group) override;  // throws, unless the group has one rank

  // As GptConfig::resolved() returns it. Its vocabulary, which sizes the table of n-grams, does not grow.
  const GptConfig& config() const { return config_; }
  // The size of the embeddings relative to an untied model's. A tied table is also the head, so it must be
  // small.
  static double input_scale(const GptConfig& config) { return config.tied ? 0.035 : 1; }

 private:
  // A Block with value embeddings: each token's row of a table is added to v, through a gate for each head.
  struct BlockWithValues {
    BlockWithValues(Parameters& parameters, const GptConfig& config, int layer);
    Var operator()(Var x, const Pass& pass, const Var& ids) const;

    Block block;
    std::optional<Embedding> table;  // only alternate blocks have a table and a gate
    std::optional<Linear> gate;
  };

  Var add_findings(const Var& x, const Lookback& past) const;
  Var point_at_guesses(const Var& x, const Lookback& past) const;

  GptConfig config_;
  Embedding tokens_;
  std::optional<Embedding> ngrams_;
  Linear neighbours_, match_lengths_;
  Norm first_norm_;
  Positions positions_;
  std::vector<BlockWithValues> blocks_;
  Norm final_norm_;
  Linear guess_gate_;
  Embedding head_;
};

}  // namespace ft
