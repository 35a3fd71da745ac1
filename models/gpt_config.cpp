#include "flashtape/models/gpt_config.h"

#include <cmath>

#include "flashtape/models/gpt_config_table.h"

namespace ft {
namespace {

struct FormDefaults {
  NormKind norm;
  PositionKind positions;
  ActivationKind activation;
};

FormDefaults defaults_of(const GptConfig& c) {
  if (c.form == Form::llama) return {NormKind::rms, PositionKind::rotary, ActivationKind::swiglu};
  return {NormKind::layer, PositionKind::learned, ActivationKind::gelu};
}

void check_size(const char* name, int size, int most) {
  require(1 <= size && size <= most, "GPT: ", name, " must be from 1 to ", most, ", got ", size);
}

void check_fields(const GptConfig& c) {
  detail::for_each_config_field([&]<class T>(const detail::ConfigField& field, T GptConfig::*value) {
    if constexpr (std::is_same_v<T, int>) {
      if (c.*value != 0 || !field.may_be_zero) check_size(field.name, c.*value, field.most);
    }
  });
  require(c.head_size != 0 || c.width % c.heads == 0, "GPT: ", c.heads, " heads do not divide the width, ",
          c.width);
  require(0 <= c.dropout && c.dropout < 1, "GPT: dropout must be in [0, 1), got ", c.dropout);
  require(0 <= c.norm_epsilon && c.norm_epsilon < 1, "GPT: the norm's epsilon must be in [0, 1), got ",
          c.norm_epsilon);
  require(c.rope_theta > 0 && std::isfinite(c.rope_theta), "GPT: rope_theta must be positive, got ",
          c.rope_theta);
  for (const auto& [name, value] :
       {std::pair("window_rope_theta", c.window_rope_theta), std::pair("attention_scale", c.attention_scale),
        std::pair("logit_softcap", c.logit_softcap)})
    require(value >= 0 && std::isfinite(value), "GPT: ", name, " must be finite and not negative, got ",
            value);
  c.rope_scaling.check();
  require(std::ssize(c.windows) <= c.layers, "GPT: there are ", c.windows.size(), " windows, but only ",
          c.layers, " layers");
  for (const int window : c.windows) require(window >= 0, "GPT: a window cannot be negative, got ", window);
}

// So that each model has one resolved config.
void unset_what_repeats_the_form(GptConfig& c) {
  const FormDefaults defaults = defaults_of(c);
  if (c.norm == defaults.norm) c.norm.reset();
  if (c.positions == defaults.positions) c.positions.reset();
  if (c.activation == defaults.activation) c.activation.reset();
  if (c.qkv_bias == c.bias) c.qkv_bias.reset();
  if (c.value_size == c.head_size) c.value_size = 0;
  if (c.mlp_bias == c.bias) c.mlp_bias.reset();
  if (c.attention_scale == 1 / std::sqrt(c.head_size)) c.attention_scale = 0;
  if (std::ranges::count(c.windows, 0) == std::ssize(c.windows)) c.windows.clear();
}

}  // namespace

NormKind GptConfig::norm_kind() const { return norm.value_or(defaults_of(*this).norm); }
PositionKind GptConfig::position_kind() const { return positions.value_or(defaults_of(*this).positions); }
ActivationKind GptConfig::activation_kind() const {
  return activation.value_or(defaults_of(*this).activation);
}

Window GptConfig::window_of(int layer) const {
  return {.left = windows.empty() ? -1 : windows[layer % windows.size()] - 1};
}

GptConfig GptConfig::resolved() const {
  check_fields(*this);
  GptConfig c = *this;
  if (hidden == 0) c.hidden = is_gated(activation_kind()) ? (width + 23) / 24 * 64 : 4 * width;
  if (kv_heads == 0) c.kv_heads = heads;
  if (head_size == 0) c.head_size = width / heads;
  check_size("the head size (width / heads)", c.head_size, 256);
  check_size("the key and value heads", c.kv_heads, heads);
  require(heads % c.kv_heads == 0, "GPT: ", c.kv_heads, " key and value heads do not divide the ", heads,
          " heads");
  require(position_kind() != PositionKind::rotary || c.head_size % 2 == 0,
          "GPT: rotary positions need an even head size, not ", c.head_size);
  unset_what_repeats_the_form(c);
  return c;
}

}  // namespace ft
