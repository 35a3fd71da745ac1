#pragma once

#include <string_view>

#include "flashtape/ops/attention/attention.h"

namespace ft {

enum class Form : uint8_t {
  gpt2,   // learned positions, layer norm and GELU
  llama,  // rotary positions, RMS norm and SwiGLU
};

std::string_view name_of(Form form);
Form parse_form(std::string_view name);

// What backward computes again instead of finding it saved. The gradients are the same.
enum class Recompute : uint8_t {
  none,
  qkv,    // q, k and v, and the norm before them: attention keeps only its input, o, m and l
  block,  // whole blocks, which keep only their input
};

std::string_view name_of(Recompute recompute);
Recompute parse_recompute(std::string_view name);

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
  int hidden = 0;    // the MLP's size; 0 is 4 x width, or about 8/3 x width in the Llama form
  bool tied = true;  // the head is the token embedding
  double norm_epsilon = 1e-5;
  bool erf_gelu = false;  // in GPT-2's form: the exact GELU instead of the tanh one
  // In the Llama form.
  int kv_heads = 0;   // 0 is as many as heads
  int head_size = 0;  // 0 is width / heads
  double rope_theta = 10000;

  // "tiny", "small" or "gpt2".
  static GptConfig preset(std::string_view name);
  // With each 0 replaced by what it stands for. Throws if no model has these sizes.
  GptConfig resolved() const;

  bool operator==(const GptConfig&) const = default;
};

}  // namespace ft
