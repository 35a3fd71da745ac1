// GptConfig, the sizes and architecture options of a Gpt.
#pragma once

#include <string_view>
#include <vector>

#include "flashtape/models/block.h"

namespace ft {

// A base architecture, which gives the defaults of the config's norm, positions and activation.
enum class Form : uint8_t {
  gpt2,   // layer norm, learned positions and GELU
  llama,  // RMS norm, rotary positions and SwiGLU
};

enum class NormKind : uint8_t { layer, rms };

struct GptConfig {
  int layers = 4;
  int heads = 4;
  int width = 128;   // the size of the residual stream (d_model)
  int context = 64;  // the maximum sequence length, in tokens
  int vocab = 65;
  bool bias = false;  // whether linear layers and layer norms have biases
  double dropout = 0;
  Backend attention = Backend::fused;
  Recompute recompute = Recompute::none;

  Form form = Form::gpt2;
  int hidden = 0;    // the MLP's hidden size; 0 means 4 x width, or about 8/3 x width if it is gated
  bool tied = true;  // whether the output head shares the token embedding's weight
  double norm_epsilon = 1e-5;
  int kv_heads = 0;   // 0 means the same as `heads`
  int head_size = 0;  // 0 means width / heads
  double rope_theta = 10000;

  // The options below are independent of one another. If norm, positions or activation is unset, `form`
  // decides it.
  std::optional<NormKind> norm{};
  std::optional<PositionKind> positions{};
  std::optional<ActivationKind> activation{};
  std::optional<bool> qkv_bias{};  // if unset, follows `bias`
  bool qk_norm = false;            // an RMS norm on each head of q and of k
  // Sliding-window sizes: how many tokens a query sees, counting its own. 0, or an empty list, is full
  // attention. The list repeats over the layers.
  std::vector<int> windows{};
  std::optional<bool> mlp_bias{};  // if unset, follows `bias`
  RopeScaling rope_scaling{};
  double window_rope_theta = 0;    // if not 0, the RoPE base of sliding-window layers, with no scaling
  bool out_norms = false;          // also normalises the outputs of attention and of the MLP
  bool scaled_embeddings = false;  // multiplies token embeddings by sqrt(width)
  double attention_scale = 0;      // the scale of the scores; 0 means 1 / sqrt(head size)
  double logit_softcap = 0;        // a cap C turns each logit z into C tanh(z / C); 0 is no cap
  int value_size = 0;              // v's head size; 0 means head_size
  bool sinks = false;              // a learned attention sink for each head
  int relative_reach = 0;          // if not 0, each head learns a bias for each distance up to this one

  // These two are for the speedrun model's hashed table. Each listed order of n-gram picks a row, and the
  // rows are joined to the model's width. An empty list means one row for each bigram.
  std::vector<int> ngrams{};
  int ngram_table = 4;  // the table's size, as a multiple of the token embedding's; 0 is no table

  // Returns the canonical config: each size of 0 is replaced by its default, and each optional field that
  // only repeats its default is unset. Throws if the values are invalid.
  GptConfig resolved() const;

  // These return what the model uses, with defaults applied.
  NormKind norm_kind() const;
  PositionKind position_kind() const;
  ActivationKind activation_kind() const;
  Window window_of(int layer) const;
  int value_head_size() const { return value_size > 0 ? value_size : head_size; }

  bool operator==(const GptConfig&) const = default;
};

}  // namespace ft
