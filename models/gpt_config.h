#pragma once

#include <string_view>
#include <vector>

#include "flashtape/models/block.h"

namespace ft {

// A family: a row of values for the config's norm, positions and activation.
enum class Form : uint8_t {
  gpt2,   // layer norm, learned positions and GELU
  llama,  // RMS norm, rotary positions and SwiGLU
};

std::string_view name_of(Form form);
Form parse_form(std::string_view name);

enum class NormKind : uint8_t { layer, rms };

struct GptConfig {
  int layers = 4;
  int heads = 4;
  int width = 128;
  int context = 64;
  int vocab = 65;
  bool bias = false;  // in the linear layers and layer norms
  double dropout = 0;
  Backend attention = Backend::fused;
  Recompute recompute = Recompute::none;

  Form form = Form::gpt2;
  int hidden = 0;    // the MLP's size; 0 is 4 x width, or about 8/3 x width with a gated activation
  bool tied = true;  // the head is the token embedding
  double norm_epsilon = 1e-5;
  bool erf_gelu = false;  // makes the activation of GPT-2's form the exact GELU instead of the tanh one
  int kv_heads = 0;       // 0 is as many as heads
  int head_size = 0;      // 0 is width / heads
  double rope_theta = 10000;

  // Each of these can be set whatever the others are. The first three are the form's if they are unset.
  std::optional<NormKind> norm{};
  std::optional<PositionKind> positions{};
  std::optional<ActivationKind> activation{};
  std::optional<bool> qkv_bias{};  // as `bias` if it is unset
  bool qk_norm = false;            // an RMS norm on each head of q and of k
  // How many tokens a query sees, counting its own; 0 is all. The layers take these in turn, and then start
  // again.
  std::vector<int> windows{};
  std::optional<bool> mlp_bias{};  // as `bias` if it is unset
  RopeScaling rope_scaling{};
  double window_rope_theta = 0;    // if not 0, layers that have a window take this base, with no scaling
  bool out_norms = false;          // a norm on the results of attention and of the MLP too
  bool scaled_embeddings = false;  // tokens' vectors are multiplied by the square root of the width
  double attention_scale = 0;      // of the scores; 0 is 1 / sqrt(head size)
  double logit_softcap = 0;        // C makes each logit z into C tanh(z / C); 0 leaves it

  // "tiny", "small" or "gpt2".
  static GptConfig preset(std::string_view name);
  // With each size of 0 replaced by what it stands for, and each field that only repeats the form unset.
  // Throws if no model has these values.
  GptConfig resolved() const;

  NormKind norm_kind() const;
  PositionKind position_kind() const;
  ActivationKind activation_kind() const;
  Window window_of(int layer) const;

  bool operator==(const GptConfig&) const = default;
};

}  // namespace ft
