#include "flashtape/models/gpt_config.h"

#include <cmath>

namespace ft {

std::string_view name_of(Form form) { return form == Form::gpt2 ? "gpt2" : "llama"; }

Form parse_form(std::string_view name) {
  require(name == "gpt2" || name == "llama", "unknown form '", name, "': expected gpt2 or llama");
  return name == "gpt2" ? Form::gpt2 : Form::llama;
}

std::string_view name_of(Recompute recompute) {
  return recompute == Recompute::none ? "none" : recompute == Recompute::qkv ? "qkv" : "block";
}

Recompute parse_recompute(std::string_view name) {
  for (const Recompute mode : {Recompute::none, Recompute::qkv, Recompute::block}) {
    if (name == name_of(mode)) return mode;
  }
  fail("unknown recompute mode '", name, "': expected none, qkv or block");
}

GptConfig GptConfig::preset(std::string_view name) {
  if (name == "tiny") return {};
  if (name == "small") return {.layers = 6, .heads = 6, .width = 384, .context = 256, .dropout = 0.2};
  require(name == "gpt2", "unknown preset '", name, "': expected tiny, small or gpt2");
  return {.layers = 12, .heads = 12, .width = 768, .context = 1024, .vocab = 50257, .bias = true};
}

GptConfig GptConfig::resolved() const {
  const auto check = [](const char* name, int size, int most) {
    require(1 <= size && size <= most, "GPT: ", name, " must be from 1 to ", most, ", got ", size);
  };
  check("layers", layers, 1024);
  check("heads", heads, 1024);
  check("width", width, 1 << 16);
  check("context", context, 1 << 24);
  check("vocab", vocab, 1 << 24);
  require(head_size != 0 || width % heads == 0, "GPT: ", heads, " heads do not divide the width, ", width);
  require(0 <= dropout && dropout < 1, "GPT: dropout must be in [0, 1), got ", dropout);
  require(0 <= norm_epsilon && norm_epsilon < 1, "GPT: the norm's epsilon must be in [0, 1), got ",
          norm_epsilon);
  require(rope_theta > 0 && std::isfinite(rope_theta), "GPT: rope_theta must be positive, got ", rope_theta);

  GptConfig c = *this;
  if (hidden == 0) c.hidden = form == Form::gpt2 ? 4 * width : (width + 23) / 24 * 64;
  if (kv_heads == 0) c.kv_heads = heads;
  if (head_size == 0) c.head_size = width / heads;
  check("the MLP's hidden size", c.hidden, 1 << 20);
  check("the head size (width / heads)", c.head_size, 256);
  check("the key and value heads", c.kv_heads, heads);
  require(heads % c.kv_heads == 0, "GPT: ", c.kv_heads, " key and value heads do not divide the ", heads,
          " heads");
  require(form == Form::llama || (c.kv_heads == heads && c.head_size * heads == width),
          "GPT: grouped heads, and a head size other than width / heads, need the Llama form");
  require(form == Form::gpt2 || c.head_size % 2 == 0, "GPT: rotary positions need an even head size, not ",
          c.head_size);
  return c;
}

}  // namespace ft
