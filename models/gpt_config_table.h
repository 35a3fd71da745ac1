// The one list of a GPT config's fields, from which come their stored form, their flags' help and their
// limits.
#pragma once

#include "flashtape/models/gpt_config.h"

namespace ft::detail {

struct ConfigField {
  const char* name;
  const char* help;
  int most = 0;                // of a size, which is at least 1
  bool may_be_zero = false;    // which stands for a default, or for none
  std::string_view choices{};  // the names of an enumeration's values, in their order
  bool is_optional = false;    // whether a file leaves it out if it is at its default
};

// Calls f(field, member) for each.
template <class F>
void for_each_config_field(const F& f) {
  using C = GptConfig;
  const auto optional = [](const char* name, const char* help, std::string_view choices = {}) {
    return ConfigField{.name = name, .help = help, .choices = choices, .is_optional = true};
  };
  f({.name = "form",
     .help = "Architecture (llama has RoPE, RMSNorm and SwiGLU); default: from --preset",
     .choices = "gpt2|llama"},
    &C::form);
  f({"layers", "Number of transformer blocks; default: from --preset", 1024}, &C::layers);
  f({"heads", "Number of attention (query) heads; default: from --preset", 1024}, &C::heads);
  f({"kv_heads", "Number of KV heads, for grouped-query attention; default: same as --heads", 1024, true},
    &C::kv_heads);
  f({"head_size", "Size of each attention head; default: width / heads", 256, true}, &C::head_size);
  f({"width", "Width of the residual stream (d_model); default: from --preset", 1 << 16}, &C::width);
  f({"hidden", "Hidden size of the MLP; default: 4 x width, or about 8/3 x width if gated", 1 << 20, true},
    &C::hidden);
  f({"context", "Sequence length, in tokens; default: from --preset or --init", 1 << 24}, &C::context);
  f({"vocab", "Vocabulary size, for bpe (usually 4096) or with no tokenizer; default: from --preset",
     1 << 24},
    &C::vocab);
  f({"bias", "Use biases in linear layers and layer norms; default: on only for --preset gpt2"}, &C::bias);
  f({"tied",
     "Tie the output head to the token embedding; default: on, except for modern and speedrun at depth 1 or "
     "2"},
    &C::tied);
  f({"norm_epsilon", "Epsilon of the norms; default: 1e-5"}, &C::norm_epsilon);
  f({"rope_theta", "Base of RoPE's frequencies; default: 10000"}, &C::rope_theta);
  f(optional("norm", "Normalisation, LayerNorm or RMSNorm; default: from --form", "layer|rms"), &C::norm);
  f(optional("positions", "Position encoding; default: from --form", "learned|rotary|none"), &C::positions);
  f(optional("activation", "Activation function of the MLP; default: from --form",
             "gelu|gelu_erf|relu_squared|swiglu|geglu"),
    &C::activation);
  f(optional("qkv_bias", "Use a bias in the q, k and v projections; default: same as --bias"), &C::qkv_bias);
  f(optional("qk_norm", "Apply RMSNorm to each head of q and k; default: on only for modern and speedrun"),
    &C::qk_norm);
  f(optional("windows", "Sliding-window sizes, repeated over the layers (0 is full attention); default: 0"),
    &C::windows);
  f(optional("mlp_bias", "Use biases in the MLP; default: same as --bias"), &C::mlp_bias);
  f(optional("rope_scaling", "Scale RoPE's frequencies for a longer context; default: no scaling"),
    &C::rope_scaling);
  f(optional("window_rope_theta", "Base of RoPE in sliding-window layers; default: as in the other layers"),
    &C::window_rope_theta);
  f(optional("out_norms", "Also normalise the outputs of attention and of the MLP; default: off"),
    &C::out_norms);
  f(optional("scaled_embeddings", "Multiply token embeddings by sqrt(width); default: off"),
    &C::scaled_embeddings);
  f(optional("attention_scale", "Scale of the attention scores; default: 1 / sqrt(head size)"),
    &C::attention_scale);
  f(optional("logit_softcap", "Cap the logits at C, as C tanh(logit / C); default: no cap"),
    &C::logit_softcap);
  f({"value_size", "Head size of v; default: that of q and k", 256, true, {}, true}, &C::value_size);
  f(optional("sinks", "Learn an attention sink for each head; default: off"), &C::sinks);
  f({"relative_reach",
     "Learn a bias for each head and each distance up to N tokens; default: no bias",
     1 << 24,
     true,
     {},
     true},
    &C::relative_reach);
  f(optional("ngrams", "Orders of the n-grams that speedrun hashes into its table; default: from --preset"),
    &C::ngrams);
  f({.name = "ngram_table",
     .help =
         "Size of that table, as a multiple of the embedding's (0 is none); default: from the run's length",
     .most = 256,
     .may_be_zero = true,
     .is_optional = true},
    &C::ngram_table);
}

// As one JSON object, without the optional fields that are at their defaults.
std::string config_to_text(const GptConfig& config);

}  // namespace ft::detail
