#include "flashtape/models/gpt.h"

#include <cmath>

#include "flashtape/models/gpt_config_table.h"
#include "flashtape/ops/dropout/dropout.h"

namespace ft {

Var Gpt::hidden(const Tensor& ids, const Pass& given) const {
  require(ids.rank() == 2 && ids.dim(1) <= context(), "GPT: expected ids [B, T] with T at most ", context(),
          ", got ", ids);
  Pass pass = given.with_defaults(config_.attention, config_.recompute);
  Var x = positions(tokens(ids), pass);
  x = dropout(x, pass.dropout(config_.dropout));
  x = run_blocks(blocks, x, pass);
  return final_norm(x);
}

Var Gpt::logits_of(const Var& hidden) const { return head.logits(hidden, config_.logit_softcap); }

Var Gpt::log_probabilities_of(const Var& hidden, const Tensor& targets) const {
  return head.log_probabilities(hidden, targets, config_.logit_softcap);
}

Var Gpt::loss(const NamedTensors& batch, const Pass& pass) const {
  const Var x = hidden(batch["inputs"], detail::pass_for_batch(pass, *this, batch));
  return head.loss(x, batch["targets"], config_.logit_softcap, pass.sample);
}

Var Gpt::loss(const Tensor& inputs, const Tensor& targets) const {
  return loss({{"inputs", inputs}, {"targets", targets}}, {.training = true});
}

namespace {

NormOptions norm_options(const GptConfig& c) {
  return {.rms = c.norm_kind() == NormKind::rms, .bias = c.bias, .epsilon = c.norm_epsilon};
}

std::vector<Block> make_blocks(Parameters& parameters, const GptConfig& c, double deviation_at_768) {
  // GPT-2's deviation at GPT-2's width, and elsewhere the one that gives activations of the same size.
  // What a layer adds to the residual stream starts smaller the more layers add to it.
  const double deviation = deviation_at_768 * std::sqrt(768.0 / c.width),
               out_deviation = deviation / std::sqrt(2 * c.layers);
  BlockOptions options{.attention = {.width = c.width,
                                     .heads = c.heads,
                                     .kv_heads = c.kv_heads,
                                     .head_size = c.head_size,
                                     .qkv_bias = c.qkv_bias.value_or(c.bias),
                                     .out_bias = c.bias,
                                     .dropout = c.dropout,
                                     .deviation = deviation,
                                     .out_deviation = out_deviation,
                                     .value_size = c.value_size,
                                     .sinks = c.sinks,
                                     .relative_reach = c.relative_reach},
                       .mlp = {c.width, c.hidden, c.activation_kind(), c.mlp_bias.value_or(c.bias), c.dropout,
                               deviation, out_deviation},
                       .norm = norm_options(c)};
  if (c.qk_norm) options.attention.qk_norm = {.rms = true, .epsilon = c.norm_epsilon};
  if (c.out_norms) options.attention.out_norm = options.mlp.out_norm = options.norm;
  if (c.attention_scale != 0) options.attention.scale = c.attention_scale;
  std::vector<Block> blocks;
  for (int layer = 0; layer < c.layers; ++layer) {
    options.attention.window = c.window_of(layer);
    blocks.emplace_back(parameters, layer, options);
  }
  return blocks;
}

}  // namespace

Gpt::Gpt(const GptConfig& c, Parameters empty, double deviation)
    : LanguageModel(c.vocab, c.context, std::move(empty)),
      config_(c),
      tokens(parameters(), "tokens", c.vocab, c.width, deviation),
      positions(parameters(), "positions",
                {c.position_kind(), c.context, c.width, c.head_size, c.rope_theta, deviation, c.rope_scaling,
                 c.window_rope_theta}),
      final_norm(parameters(), "final_norm", c.width, norm_options(c)),
      blocks(make_blocks(parameters(), c, deviation)),
      head(c.tied ? tokens : Embedding(parameters(), "head", c.vocab, c.width, deviation)) {
  require(c.ngrams.empty() && c.ngram_table == GptConfig().ngram_table,
          "GPT: only a speedrun model has a table of n-grams");
  if (c.scaled_embeddings) tokens.scale = std::sqrt(c.width);
}

Gpt::Gpt(const GptConfig& config, Device device, DType dtype)
    : Gpt(config.resolved(), Parameters(device, dtype), 0.02) {}

Gpt Gpt::blank(const GptConfig& config, Device device, DType dtype, bool frozen) {
  const random::ScopedState restore_on_exit;
  return {config.resolved(), Parameters(device, dtype, frozen), 0};
}

Gpt Gpt::clone() const {
  require_as_configured("clone", /*may_be_split=*/true);
  Gpt copy = blank(config_, device(), dtype());
  copy.parameters().copy_from(parameters());
  const auto is_frozen_here = [&](const Parameters::Entry& entry) {
    return parameters().entry(entry.name).frozen();
  };
  if (std::ranges::any_of(parameters().entries(), is_frozen_here)) copy.parameters().freeze(is_frozen_here);
  return copy;
}

std::vector<LayerRef> Gpt::list_layers() {
  std::vector<LayerRef> layers{&tokens, &head, &positions};
  for (Block& block : blocks) layers.emplace_back(&block);
  return layers;
}

void Gpt::grow_vocab(int vocab) {
  LanguageModel::grow_vocab(vocab);
  config_.vocab = this->vocab();
}

bool Gpt::is_as_configured() const {
  const bool is_split = parameters().tensor_ranks().size() > 1;
  const auto is_plain = [is_split](const Block& b) {  // A split replaces the two projections.
    return b.attention.qkv.is_plain() && b.mlp.up.is_plain() &&
           (is_split || (b.attention.out.is_plain() && b.mlp.down.is_plain()));
  };
  const auto has_configured_options = [&](const Block& b) {
    const AttentionLayerOptions& a = b.attention.options;
    return !a.pattern.defined() && a.causal == AttentionLayerOptions().causal &&
           a.window == config_.window_of(static_cast<int>(&b - blocks.data())) &&
           a.scale.value_or(0) == config_.attention_scale &&
           b.mlp.options.activation == config_.activation_kind();
  };
  return parameters().entries().size() == configured_parameters_ && std::ssize(blocks) == config_.layers &&
         std::ranges::all_of(blocks, is_plain) && std::ranges::all_of(blocks, has_configured_options);
}

void Gpt::require_as_configured(const char* action, bool may_be_split) const {
  require(may_be_split || parameters().tensor_ranks().size() == 1, "cannot ", action,
          " a GPT that is split over ranks; clone() returns a whole one");
  require(is_as_configured(), "cannot ", action,
          " a GPT whose layers were changed; make the changes again on a new one, and use parameters().save, "
          "load or copy_from");
}

std::optional<KvCacheOptions> Gpt::cache_layout() const {
  return blocks.at(0).attention.cache_layout(static_cast<int>(blocks.size()), context());
}

std::string Gpt::description() const { return detail::config_to_text(config_); }

}  // namespace ft
