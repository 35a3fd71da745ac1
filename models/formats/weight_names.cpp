#include "flashtape/models/formats/weight_names.h"

#include "flashtape/ops/arithmetic/arithmetic.h"

namespace ft::detail {
namespace {

// A layer's three names. Theirs is the rows from `begin` to `end` of ours, or all of them if `end` is 0.
struct LayerNames {
  std::string ours, hugging_face, gguf;
  int begin = 0, end = 0;
};

struct ModelNames {
  std::vector<LayerNames> outside_blocks, in_block;
  std::string block_prefix;  // in transformers
};

ModelNames gpt2_names() {
  return {{{"tokens", "transformer.wte", "token_embd"},
           {"positions", "transformer.wpe", "position_embd"},
           {"final_norm", "transformer.ln_f", "output_norm"},
           {"head", "lm_head", "output"}},
          {{"attention_norm", "ln_1", "attn_norm"},
           {"qkv", "attn.c_attn", "attn_qkv"},
           {"attention_out", "attn.c_proj", "attn_output"},
           {"mlp_norm", "ln_2", "ffn_norm"},
           {"mlp_up", "mlp.c_fc", "ffn_up"},
           {"mlp_down", "mlp.c_proj", "ffn_down"}},
          "transformer.h."};
}

ModelNames llama_names(const GptConfig& c) {
  const int q = c.heads * c.head_size, kv = c.kv_heads * c.head_size;
  return {{{"tokens", "model.embed_tokens", "token_embd"},
           {"final_norm", "model.norm", "output_norm"},
           {"head", "lm_head", "output"}},
          {{"attention_norm", "input_layernorm", "attn_norm"},
           {"qkv", "self_attn.q_proj", "attn_q", 0, q},
           {"qkv", "self_attn.k_proj", "attn_k", q, q + kv},
           {"qkv", "self_attn.v_proj", "attn_v", q + kv, q + 2 * kv},
           {"q_norm", "self_attn.q_norm", "attn_q_norm"},
           {"k_norm", "self_attn.k_norm", "attn_k_norm"},
           {"attention_out", "self_attn.o_proj", "attn_output"},
           {"attention_out_norm", "post_attention_layernorm", "post_attention_norm"},
           {"mlp_norm", c.out_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm", "ffn_norm"},
           {"mlp_up", "mlp.gate_proj", "ffn_gate", 0, c.hidden},
           {"mlp_up", "mlp.up_proj", "ffn_up", c.hidden, 2 * c.hidden},
           {"mlp_down", "mlp.down_proj", "ffn_down"},
           {"mlp_out_norm", "post_feedforward_layernorm", "post_ffw_norm"}},
          "model.layers."};
}

// Adds the layer's weight and bias, if the model has that layer.
void add_layer(const Parameters& parameters, const Family& family, const LayerNames& names,
               std::vector<NamedWeight>& weights) {
  if (!parameters.contains(names.ours + ".weight")) return;
  const auto add = [&](const char* suffix, const Tensor& whole) -> NamedWeight& {
    weights.push_back({names.hugging_face + suffix, names.gguf + suffix,
                       names.end == 0 ? whole : whole.slice(0, names.begin, names.end)});
    return weights.back();
  };
  const Parameters::Entry& entry = parameters.entry(names.ours + ".weight");
  NamedWeight& weight = add(".weight", entry.unpadded());
  weight.is_norm = entry.kind == Parameters::Kind::vector;
  weight.transposed_in_hugging_face = family.is_gpt2() && entry.kind == Parameters::Kind::linear;
  if (parameters.contains(names.ours + ".bias")) {
    add(".bias", parameters.entry(names.ours + ".bias").master);
  } else if (family.is_gpt2() && entry.kind != Parameters::Kind::table) {
    add(".bias", Tensor::zeros({entry.master.dim(0)}));
  }
}

}  // namespace

void NamedWeight::read(const SafetensorsFile& file, const std::string& name, const Family& family) const {
  file.read_into(name, as_stored());
  if (is_norm && family.norm_offset != 0) view.copy_from((view + family.norm_offset).value());
}

std::vector<NamedWeight> list_weights(const Gpt& model, const Family& family) {
  const ModelNames names = family.is_gpt2() ? gpt2_names() : llama_names(model.config());
  std::vector<NamedWeight> weights;
  for (const LayerNames& layer : names.outside_blocks) add_layer(model.parameters(), family, layer, weights);
  for (int block = 0; block < model.config().layers; ++block) {
    for (LayerNames layer : names.in_block) {
      layer.ours = join("block", block, ".", layer.ours);
      layer.hugging_face = join(names.block_prefix, block, ".", layer.hugging_face);
      layer.gguf = join("blk.", block, ".", layer.gguf);
      add_layer(model.parameters(), family, layer, weights);
    }
  }
  return weights;
}

}  // namespace ft::detail
