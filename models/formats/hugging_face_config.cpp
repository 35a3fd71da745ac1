// A key that is missing takes the default that transformers gives it.
#include "flashtape/models/formats/hugging_face_config.h"

#include "flashtape/core/files/json.h"

namespace ft {
namespace {

using namespace detail;

void expect(const Json& json, const char* key, const Json& supported) {
  const Json& value = member(json, key);
  require(value.is_null() || value == supported, key, " is ", excerpt(value), ", and only ",
          excerpt(supported), " is supported");
}

GptConfig parse_gpt2(const Json& json) {
  expect(json, "scale_attn_weights", true);
  expect(json, "scale_attn_by_inverse_layer_idx", false);
  expect(json, "add_cross_attention", false);
  const auto activation = get_or<std::string>(json, "activation_function", "gelu_new");
  if (activation != "gelu" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast")
    expect(json, "activation_function", "gelu_new");
  // transformers also takes the names that other families use, and prefers them.
  return {.layers = get_or(json, "num_hidden_layers", get_or(json, "n_layer", 12)),
          .heads = get_or(json, "num_attention_heads", get_or(json, "n_head", 12)),
          .width = get_or(json, "hidden_size", get_or(json, "n_embd", 768)),
          .context = get_or(json, "max_position_embeddings", get_or(json, "n_positions", 1024)),
          .vocab = get_or(json, "vocab_size", 50257),
          .bias = true,
          .hidden = get_or(json, "n_inner", 0),
          .tied = get_or(json, "tie_word_embeddings", true),
          .norm_epsilon = get_or(json, "layer_norm_epsilon", 1e-5),
          .erf_gelu = activation == "gelu"};
}

GptConfig parse_llama(const Json& json) {
  expect(json, "hidden_act", "silu");
  expect(json, "partial_rotary_factor", 1);
  const bool bias = get_or(json, "attention_bias", false);
  require(bias == get_or(json, "mlp_bias", false),
          "attention_bias and mlp_bias differ, which is not supported");
  double theta = get_or(json, "rope_theta", 1e4);
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Json& rope = member(json, key);
    if (rope.is_null()) continue;
    for (const char* type : {"rope_type", "type"}) expect(rope, type, "default");
    expect(rope, "partial_rotary_factor", 1);
    theta = get_or(rope, "rope_theta", theta);
  }
  return {.layers = get_or(json, "num_hidden_layers", 32),
          .heads = get_or(json, "num_attention_heads", 32),
          .width = get_or(json, "hidden_size", 4096),
          .context = get_or(json, "max_position_embeddings", 2048),
          .vocab = get_or(json, "vocab_size", 32000),
          .bias = bias,
          .form = Form::llama,
          .hidden = get_or(json, "intermediate_size", 11008),
          .tied = get_or(json, "tie_word_embeddings", false),
          .norm_epsilon = get_or(json, "rms_norm_eps", 1e-6),
          .kv_heads = get_or(json, "num_key_value_heads", 0),
          .head_size = get_or(json, "head_dim", 0),
          .rope_theta = theta};
}

Json describe_gpt2(const GptConfig& c) {
  return {{"architectures", {"GPT2LMHeadModel"}},
          {"n_layer", c.layers},
          {"n_head", c.heads},
          {"n_embd", c.width},
          {"n_positions", c.context},
          {"n_ctx", c.context},  // llama.cpp's converter reads this older name
          {"n_inner", c.hidden},
          {"activation_function", c.erf_gelu ? "gelu" : "gelu_new"},
          {"layer_norm_epsilon", c.norm_epsilon},
          {"attn_pdrop", c.dropout},
          {"embd_pdrop", c.dropout},
          {"resid_pdrop", c.dropout}};
}

Json describe_llama(const GptConfig& c) {
  return {{"architectures", {"LlamaForCausalLM"}},
          {"num_hidden_layers", c.layers},
          {"num_attention_heads", c.heads},
          {"num_key_value_heads", c.kv_heads},
          {"head_dim", c.head_size},
          {"hidden_size", c.width},
          {"max_position_embeddings", c.context},
          {"intermediate_size", c.hidden},
          {"hidden_act", "silu"},
          {"rms_norm_eps", c.norm_epsilon},
          {"attention_bias", c.bias},
          {"mlp_bias", c.bias},
          {"attention_dropout", c.dropout},
          {"rope_theta", c.rope_theta},
          {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", c.rope_theta}}}};
}

}  // namespace

GptConfig parse_hugging_face_config(std::string_view text) {
  return explaining("the config is unusable", [&] {
    const Json json = parse_json(text);
    const auto type = get<std::string>(json, "model_type");
    require(type == "gpt2" || type == "llama", "model_type is ", excerpt(type),
            ", and only gpt2 and llama are supported");
    require(member(json, "quantization_config").is_null(), "quantized models are not supported");
    return (type == "gpt2" ? parse_gpt2(json) : parse_llama(json)).resolved();
  });
}

std::string detail::hugging_face_config(const GptConfig& config, std::optional<int32_t> end_of_text) {
  Json json = config.form == Form::gpt2 ? describe_gpt2(config) : describe_llama(config);
  const Json end = end_of_text ? Json(*end_of_text) : Json();
  json.update({{"model_type", name_of(config.form)},
               {"vocab_size", config.vocab},
               {"tie_word_embeddings", config.tied},
               {"bos_token_id", end},
               {"eos_token_id", end},
               {"torch_dtype", "float32"},
               {"dtype", "float32"}});
  return to_text(json, true) + "\n";
}

}  // namespace ft
