// The one list of a GPT config's fields, from which come their stored form, their flags' help and their
// limits.
#pragma once

#include "flashtape/models/gpt_config.h"

namespace ft::detail {

struct ConfigField {
  const char* name;
  const char* help;
  int most = 0;                // of a size, which is at least 1
  bool may_be_zero = false;    // which resolved() replaces
  std::string_view choices{};  // the names of an enumeration's values, in their order
  int version = 1;             // of the format that first stored it
};

// Calls f(field, member) for each.
template <class F>
void for_each_config_field(const F& f) {
  using C = GptConfig;
  const auto added = [](const char* name, const char* help, std::string_view choices = {}) {
    return ConfigField{.name = name, .help = help, .choices = choices, .version = 2};
  };
  f({.name = "form", .help = "llama has RoPE, RMSNorm and SwiGLU; default: gpt2", .choices = "gpt2|llama"},
    &C::form);
  f({"layers", "Blocks", 1024}, &C::layers);
  f({"heads", "Query heads", 1024}, &C::heads);
  f({"kv_heads", "Key and value heads; default: as many", 1024, true}, &C::kv_heads);
  f({"head_size", "Default: width / heads", 256, true}, &C::head_size);
  f({"width", "Of the residual stream", 1 << 16}, &C::width);
  f({"hidden", "Of the MLP; default: 4 x width, or 8/3 x with SwiGLU", 1 << 20, true}, &C::hidden);
  f({"context", "Tokens in a window", 1 << 24}, &C::context);
  f({"vocab", "Tokens: for bpe (default: 4096), or where there is no tokenizer", 1 << 24}, &C::vocab);
  f({"bias", "Biases in linear layers and layer norms"}, &C::bias);
  f({"tied", "The head is the token embedding; default: on"}, &C::tied);
  f({"norm_epsilon", "Default: 1e-5"}, &C::norm_epsilon);
  f({"erf_gelu", "The exact GELU in GPT-2's form"}, &C::erf_gelu);
  f({"rope_theta", "Default: 10000"}, &C::rope_theta);
  f(added("norm", "Default: the form's", "layer|rms"), &C::norm);
  f(added("positions", "Default: the form's", "learned|rotary|none"), &C::positions);
  f(added("activation", "Of the MLP; default: the form's", "gelu|gelu_erf|relu_squared|swiglu|geglu"),
    &C::activation);
  f(added("qkv_bias", "A bias for q, k and v; default: as --bias"), &C::qkv_bias);
  f(added("qk_norm", "An RMS norm on each head of q and of k"), &C::qk_norm);
  f(added("windows", "The tokens that attention sees, or 0 for all; the layers take these in turn"),
    &C::windows);
  f(added("mlp_bias", "Biases in the MLP; default: as --bias"), &C::mlp_bias);
  f(added("rope_scaling", "Stretches RoPE to a longer context"), &C::rope_scaling);
  f(added("window_rope_theta", "RoPE's base in the layers that have a window"), &C::window_rope_theta);
  f(added("out_norms", "A norm on the results of attention and of the MLP too"), &C::out_norms);
  f(added("scaled_embeddings", "Multiply tokens' vectors by the square root of the width"),
    &C::scaled_embeddings);
  f(added("attention_scale", "Default: 1 / sqrt(head size)"), &C::attention_scale);
  f(added("logit_softcap", "C: logits become C tanh(logit / C)"), &C::logit_softcap);
}

// The first field of a resolved config that makes it neither GPT-2's form nor Llama's, or "". Format version
// 1 holds only models that have none.
std::string field_beyond_form(const GptConfig& config);

// As one JSON object, without the fields of version 2 that are at their defaults.
std::string config_to_text(const GptConfig& config);

}  // namespace ft::detail
