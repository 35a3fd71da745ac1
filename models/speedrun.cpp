// A transformer spends much of a short run on learning to look up the token before, and to copy what followed
// a phrase earlier in the text. This model is handed both. docs/recipes.md describes the whole.
#include "flashtape/models/speedrun.h"

#include <cmath>

#include "flashtape/core/kernel.h"
#include "flashtape/models/gpt_config_table.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/compare/compare.h"
#include "flashtape/ops/dropout/dropout.h"
#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

constexpr double kSoftcap = 15;
constexpr int kGuesses = Lookback::kGuesses;

std::vector<int> ngram_orders(const GptConfig& c) { return c.ngrams.empty() ? std::vector{2} : c.ngrams; }

}  // namespace

Var Speedrun::hidden(const Tensor& given_ids, const Pass& given) const {
  require(given_ids.rank() == 2 && given_ids.dim(1) <= context(),
          "speedrun: expected ids [B, T] with T at most ", context(), ", got ", given_ids);
  Pass pass = given.with_defaults(config_.attention, config_.recompute);
  const Tensor ids = given_ids.to(device());
  const Tensor places = pass.positions.defined() ? pass.positions : Tensor::range(ids.dim(1), device());
  const Tensor text = pass.history(ids);
  const Lookback past = look_back(text, places);

  Var x = tokens_(ids);
  if (ngrams_) {
    const Tensor rows =
        hash_ngrams(text, places, ngram_orders(config_), static_cast<int32_t>(ngrams_->count));
    x = x + reshape((*ngrams_)(rows), x.shape());
  }
  x = first_norm_(add_findings(x, past));
  x = dropout(positions_(x, pass), pass.dropout(config_.dropout));
  x = run_blocks(blocks_, x, pass, ids);
  return point_at_guesses(final_norm_(x), past);
}

// Adds projections of what look_back has found.
Var Speedrun::add_findings(const Var& x, const Lookback& past) const {
  const Shape rows = x.shape().with(-1, -1);
  const Var neighbours = concat({unsqueeze(past.previous, 2), past.guesses}, 2);
  const Tensor lengths_in_unary = unsqueeze(past.lengths, 3) > Tensor::range(Lookback::kLongest, device());
  return match_lengths_(lengths_in_unary.to(dtype()).reshape(rows),
                        neighbours_(reshape(tokens_(neighbours.value()), rows), x));
}

Var Speedrun::BlockWithValues::operator()(Var x, const Pass& pass, const Var& ids) const {
  if (!table || !gate) return block(x, pass);

  const Var normed = pass.toward_qkv(block.attention_norm, x);
  const Var values = (*table)(ids.value()), all_gates = (*gate)(normed);
  Pass with_values = pass;
  with_values.attend = [&](int layer, const Var& qkv, int64_t kv_heads, const AttentionOptions& options) {
    const Var gates = 2 * sigmoid(slice(all_gates, -1, 0, kv_heads));
    const Var sum = add_gated(reshape(qkv, {qkv.dim(0), qkv.dim(1), -1}), values, gates);
    return pass.attend(layer, reshape(sum, qkv.shape()), kv_heads, options);
  };
  x = block.attention.add_to(x, normed, with_values);
  return block.mlp.add_to(x, x, pass, &block.mlp_norm);
}

// Adding a token's row of the head raises its logit, so the model can copy a token that it has rarely seen.
Var Speedrun::point_at_guesses(const Var& x, const Lookback& past) const {
  const Var gates = guess_gate_(x);
  Var pointed = x;
  for (int k = 0; k < kGuesses; ++k)
    pointed = add_gated(pointed, head_(past.guesses.select(2, k)), slice(gates, -1, k, k + 1));
  return pointed;
}

Var Speedrun::logits_of(const Var& hidden) const { return head_.logits(hidden, kSoftcap); }

Var Speedrun::log_probabilities_of(const Var& hidden, const Tensor& targets) const {
  return head_.log_probabilities(hidden, targets, kSoftcap);
}

Var Speedrun::loss(const NamedTensors& batch, const Pass& pass) const {
  const Var x = hidden(batch["inputs"], detail::pass_for_batch(pass, *this, batch));
  return head_.loss(x, batch["targets"], kSoftcap, pass.sample);
}

std::optional<KvCacheOptions> Speedrun::cache_layout() const {
  return blocks_[0].block.attention.cache_layout(config_.layers, context());
}

std::string Speedrun::description() const { return "speedrun " + detail::config_to_text(config_); }

std::vector<LayerRef> Speedrun::list_layers() {
  std::vector<LayerRef> layers{&tokens_, &head_};
  for (BlockWithValues& each : blocks_) {
    layers.emplace_back(&each.block);
    if (each.table) layers.emplace_back(&*each.table);
  }
  return layers;
}

void Speedrun::split_over(const Group& group) {
  require(group.size() == 1, "a speedrun model cannot be split over tensor ranks; leave --tensor out");
}

namespace {

GptConfig checked(const GptConfig& given) {
  GptConfig c = given.resolved();
  require(c.norm_kind() == NormKind::rms && c.position_kind() == PositionKind::rotary && c.qk_norm &&
              !c.bias && c.qkv_bias != true,
          "speedrun always has RMS norms, rotary positions, QK-norm and no biases; the modern "
          "preset lets you change those");
  require(!c.mlp_bias && c.rope_scaling == RopeScaling() && c.window_rope_theta == 0 && !c.out_norms &&
              !c.scaled_embeddings && c.attention_scale == 0 && c.logit_softcap == 0,
          "speedrun does not take mlp_bias, rope_scaling, window_rope_theta, out_norms, scaled_embeddings, "
          "attention_scale or logit_softcap");
  require(c.value_size == 0,
          "speedrun's v has the head size of q and k; the modern preset takes --value-size");
  return c;
}

NormOptions rms_options(const GptConfig& c) { return {.rms = true, .epsilon = c.norm_epsilon}; }

// The two layers that write to the stream start at zero, so each block starts as the identity.
BlockOptions identity_block(const GptConfig& c, int layer) {
  const double deviation = 1 / std::sqrt(c.width);
  return {.attention = {.width = c.width,
                        .heads = c.heads,
                        .kv_heads = c.kv_heads,
                        .head_size = c.head_size,
                        .window = c.window_of(layer),
                        .qk_norm = rms_options(c),
                        .dropout = c.dropout,
                        .deviation = deviation,
                        .out_deviation = 0,
                        .sinks = c.sinks,
                        .relative_reach = c.relative_reach},
          .mlp = {c.width, c.hidden, c.activation_kind(), false, c.dropout, 0.4 * deviation, 0},
          .norm = rms_options(c)};
}

std::optional<Embedding> make_ngram_table(Parameters& parameters, const GptConfig& c) {
  if (c.ngram_table == 0) return std::nullopt;
  const int64_t parts = std::ssize(ngram_orders(c)),
                rows = parts * std::max<int64_t>(8192, int64_t{c.ngram_table} * c.vocab);
  require(c.width % parts == 0, "speedrun: ", parts, " n-grams cannot share the width, ", c.width,
          ", evenly");
  require(rows <= INT32_MAX, "speedrun: the table of n-grams can have at most 2^31 rows, not ", rows);
  return Embedding(parameters, c.ngrams.empty() ? "bigram_table" : "ngram_table", rows, c.width / parts,
                   /*deviation=*/0);
}

// Gates have spare outputs, up to a width that multiplies fast.
Linear make_gate(Parameters& parameters, const std::string& name, const GptConfig& c, int64_t outputs) {
  return {parameters, name, c.width, detail::round_up(outputs, 8), /*with_bias=*/false, /*deviation=*/0};
}

}  // namespace

Speedrun::BlockWithValues::BlockWithValues(Parameters& parameters, const GptConfig& c, int layer)
    : block(parameters, layer, identity_block(c, layer)) {
  if ((c.layers - 1 - layer) % 2 != 0) return;
  table.emplace(parameters, block.name + ".value_table", c.vocab, c.kv_heads * c.head_size,
                /*deviation=*/0.05);
  gate = make_gate(parameters, block.name + ".value_gate", c, c.kv_heads);
}

Speedrun::Speedrun(const GptConfig& config, Device device, DType dtype)
    : LanguageModel(config.vocab, config.context, device, dtype),
      config_(checked(config)),
      tokens_(parameters(), "tokens", vocab(), config_.width, /*deviation=*/0.8 * input_scale(config_)),
      ngrams_(make_ngram_table(parameters(), config_)),
      neighbours_(parameters(), "neighbours", int64_t{1 + kGuesses} * config_.width, config_.width,
                  /*with_bias=*/false,
                  /*deviation=*/0.25 / std::sqrt(config_.width)),
      match_lengths_(parameters(), "match_lengths", int64_t{kGuesses} * Lookback::kLongest, config_.width,
                     /*with_bias=*/false,
                     /*deviation=*/0.15 * input_scale(config_)),
      first_norm_(parameters(), "first_norm", config_.width, rms_options(config_)),
      positions_(parameters(), "positions",
                 {.kind = PositionKind::rotary, .head_size = config_.head_size, .theta = config_.rope_theta}),
      final_norm_(parameters(), "final_norm", config_.width, rms_options(config_)),
      guess_gate_(make_gate(parameters(), "guess_gate", config_, kGuesses)),
      head_(config_.tied ? tokens_
                         : Embedding(parameters(), "head", vocab(), config_.width, /*deviation=*/0.001)) {
  for (int layer = 0; layer < config_.layers; ++layer) blocks_.emplace_back(parameters(), config_, layer);
}

}  // namespace ft
