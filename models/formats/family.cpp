// Each family's config.json, in both directions. transformers 4 writes rope_theta and rope_scaling, and 5
// writes rope_parameters; both are read and written.
#include "flashtape/models/formats/family.h"

#include <cmath>

#include "flashtape/models/config_json.h"

namespace ft::detail {
namespace {

constexpr const char* kSliding = "sliding_attention";
constexpr const char* kFull = "full_attention";

void expect(const Json& json, const char* key, const Json& supported) {
  const Json& value = member(json, key);
  require(value.is_null() || value == supported, key, " is ", excerpt(value), ", and only ",
          excerpt(supported), " is supported");
}

Json with(Json object, const Json& changes) {
  object.update(changes);
  return object;
}

Json object_or_empty(const Json& json, const char* key) { return get_or(json, key, Json::object()); }

GptConfig read_gpt2(const Json& json) {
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
          .activation = activation == "gelu" ? ActivationKind::gelu_erf : ActivationKind::gelu};
}

Json describe_gpt2(const GptConfig& c) {
  return {{"n_layer", c.layers},
          {"n_head", c.heads},
          {"n_embd", c.width},
          {"n_positions", c.context},
          {"n_ctx", c.context},  // llama.cpp's converter reads this older name
          {"n_inner", c.hidden},
          {"activation_function", c.activation_kind() == ActivationKind::gelu_erf ? "gelu" : "gelu_new"},
          {"layer_norm_epsilon", c.norm_epsilon},
          {"attn_pdrop", c.dropout},
          {"embd_pdrop", c.dropout},
          {"resid_pdrop", c.dropout}};
}

RopeScaling read_rope_scaling(const Json& rope, int context) {
  expect(rope, "partial_rotary_factor", 1);
  const auto type = get_or(rope, "rope_type", get_or<std::string>(rope, "type", "default"));
  if (type == "default") return {};
  if (type == "linear") return {get<double>(rope, "factor")};
  require(type == "llama3", "rope_type is ", excerpt(type),
          ", and only default, linear and llama3 are supported");
  return {get<double>(rope, "factor"), std::max(1, get_or(rope, "original_max_position_embeddings", context)),
          get<double>(rope, "low_freq_factor"), get<double>(rope, "high_freq_factor")};
}

Json describe_rope(double theta, const RopeScaling& scaling) {
  if (scaling == RopeScaling()) return {{"rope_type", "default"}, {"rope_theta", theta}};
  if (scaling.original_context == 0)
    return {{"rope_type", "linear"}, {"rope_theta", theta}, {"factor", scaling.factor}};
  return {{"rope_type", "llama3"},
          {"rope_theta", theta},
          {"factor", scaling.factor},
          {"original_max_position_embeddings", scaling.original_context},
          {"low_freq_factor", scaling.slow_turns},
          {"high_freq_factor", scaling.fast_turns}};
}

// What all the descendants of Llama share. `rope_parameters` are those of the layers that see every token.
GptConfig read_decoder(const Json& json, const Json& rope_parameters) {
  expect(json, "partial_rotary_factor", 1);
  const Json scaling = object_or_empty(json, "rope_scaling"),
             &rope = scaling.empty() ? rope_parameters : scaling;
  const int context = get_or(json, "max_position_embeddings", 2048);
  return {.layers = get_or(json, "num_hidden_layers", 32),
          .heads = get_or(json, "num_attention_heads", 32),
          .width = get_or(json, "hidden_size", 4096),
          .context = context,
          .vocab = get_or(json, "vocab_size", 32000),
          .form = Form::llama,
          .hidden = get_or(json, "intermediate_size", 11008),
          .tied = get_or(json, "tie_word_embeddings", false),
          .norm_epsilon = get_or(json, "rms_norm_eps", 1e-6),
          .kv_heads = get_or(json, "num_key_value_heads", 0),
          .head_size = get_or(json, "head_dim", 0),
          .rope_theta = get_or(rope, "rope_theta",
                               get_or(rope_parameters, "rope_theta", get_or(json, "rope_theta", 1e4))),
          .rope_scaling = read_rope_scaling(rope, context)};
}

Json describe_decoder(const GptConfig& c) {
  const Json rope = describe_rope(c.rope_theta, c.rope_scaling);
  Json json{{"num_hidden_layers", c.layers},
            {"num_attention_heads", c.heads},
            {"num_key_value_heads", c.kv_heads},
            {"head_dim", c.head_size},
            {"hidden_size", c.width},
            {"max_position_embeddings", c.context},
            {"intermediate_size", c.hidden},
            {"hidden_act", "silu"},
            {"rms_norm_eps", c.norm_epsilon},
            {"attention_dropout", c.dropout},
            {"rope_theta", c.rope_theta},
            {"rope_parameters", rope}};
  if (c.rope_scaling != RopeScaling()) (json["rope_scaling"] = rope).erase("rope_theta");
  return json;
}

GptConfig read_swiglu_decoder(const Json& json) {
  expect(json, "hidden_act", "silu");
  return read_decoder(json, object_or_empty(json, "rope_parameters"));
}

// Each layer's window. Without layer_types, `slides` says which layers have one.
std::vector<int> read_windows(const Json& json, const GptConfig& c, const std::function<bool(int)>& slides) {
  const Json& types = member(json, "layer_types");
  const int layers = c.resolved().layers;  // which refuses an absurd number
  require(types.is_null() || (types.is_array() && std::ssize(types) == layers),
          "layer_types does not have a type for each of the ", layers, " layers");
  std::vector<int> windows;
  for (int layer = 0; layer < layers; ++layer) {
    const Json type = types.is_null() ? Json(slides(layer) ? kSliding : kFull) : types[layer];
    require(type == kSliding || type == kFull, "the layer type ", excerpt(type), " is not supported");
    windows.push_back(type == kSliding ? get_or(json, "sliding_window", 0) : 0);
  }
  return windows;
}

Json widest_window(const GptConfig& c) {
  return c.windows.empty() ? Json() : Json(std::ranges::max(c.windows));
}

Json describe_windows(const GptConfig& c) {
  Json types = Json::array();
  for (int layer = 0; layer < c.layers; ++layer)
    types.push_back(c.window_of(layer).left >= 0 ? kSliding : kFull);
  return {{"sliding_window", widest_window(c)}, {"layer_types", types}};
}

GptConfig read_llama(const Json& json) {
  GptConfig c = read_swiglu_decoder(json);
  c.bias = get_or(json, "attention_bias", false);
  c.mlp_bias = get_or(json, "mlp_bias", false);
  return c;
}

Json describe_llama(const GptConfig& c) {
  return with(describe_decoder(c), {{"attention_bias", c.bias}, {"mlp_bias", c.mlp_bias.value_or(c.bias)}});
}

GptConfig read_mistral(const Json& json) {
  require(member(json, "layer_types").is_null(), "layer_types is not supported in a Mistral model");
  GptConfig c = read_swiglu_decoder(json);
  c.windows = {get_or(json, "sliding_window", 0)};
  return c;
}

Json describe_mistral(const GptConfig& c) {
  return with(describe_decoder(c), {{"sliding_window", widest_window(c)}});
}

GptConfig read_qwen(const Json& json) {
  GptConfig c = read_swiglu_decoder(json);
  const int first_sliding = get_or(json, "max_window_layers", 28);
  if (get_or(json, "use_sliding_window", false))
    c.windows = read_windows(json, c, [&](int layer) { return layer >= first_sliding; });
  return c;
}

Json describe_qwen(const GptConfig& c) {
  return with(with(describe_decoder(c), describe_windows(c)), {{"use_sliding_window", !c.windows.empty()}});
}

GptConfig read_qwen2(const Json& json) {
  GptConfig c = read_qwen(json);
  c.qkv_bias = true;
  return c;
}

GptConfig read_qwen3(const Json& json) {
  GptConfig c = read_qwen(json);
  c.bias = get_or(json, "attention_bias", false);
  c.mlp_bias = false;
  c.qk_norm = true;
  return c;
}

Json describe_qwen3(const GptConfig& c) { return with(describe_qwen(c), {{"attention_bias", c.bias}}); }

// transformers does not apply attn_logit_softcapping in this family.
GptConfig read_gemma3(const Json& json) {
  expect(json, "hidden_activation", "gelu_pytorch_tanh");
  expect(json, "use_bidirectional_attention", false);
  const Json ropes = object_or_empty(json, "rope_parameters"), local_rope = object_or_empty(ropes, kSliding);
  GptConfig c = read_decoder(json, object_or_empty(ropes, kFull));
  require(read_rope_scaling(local_rope, c.context) == RopeScaling(), "scaled RoPE is not supported in ",
          kSliding);
  const int period = std::max(1, get_or(json, "sliding_window_pattern", 6));
  c.windows = read_windows(json, c, [&](int layer) { return (layer + 1) % period != 0; });
  c.window_rope_theta = get_or(local_rope, "rope_theta", get_or(json, "rope_local_base_freq", 1e4));
  c.attention_scale = 1 / std::sqrt(get_or(json, "query_pre_attn_scalar", 256.0));
  c.logit_softcap = get_or(json, "final_logit_softcapping", 0.0);
  c.bias = get_or(json, "attention_bias", false);
  c.mlp_bias = false;
  c.activation = ActivationKind::geglu;
  c.qk_norm = c.out_norms = c.scaled_embeddings = true;
  return c;
}

Json describe_gemma3(const GptConfig& c) {
  const double local_theta = c.window_rope_theta != 0 ? c.window_rope_theta : c.rope_theta;
  Json json = with(describe_decoder(c), describe_windows(c));
  json.erase("hidden_act");
  return with(json, {{"hidden_activation", "gelu_pytorch_tanh"},
                     {"sliding_window", c.windows.empty() ? Json(c.context) : widest_window(c)},
                     {"rope_local_base_freq", local_theta},
                     {"rope_parameters",
                      {{kFull, json["rope_parameters"]}, {kSliding, describe_rope(local_theta, {})}}},
                     {"query_pre_attn_scalar",
                      c.attention_scale == 0 ? c.head_size : std::lround(std::pow(c.attention_scale, -2))},
                     {"final_logit_softcapping", c.logit_softcap == 0 ? Json() : Json(c.logit_softcap)},
                     {"attention_bias", c.bias}});
}

constexpr std::array kFamilies{
    Family{"gpt2", "GPT2LMHeadModel", "gpt2", "{}", read_gpt2, describe_gpt2},
    Family{"llama", "LlamaForCausalLM", "llama", "{}", read_llama, describe_llama},
    Family{"mistral", "MistralForCausalLM", "llama",
           R"({"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
               "sliding_window": 4096})",
           read_mistral, describe_mistral},
    Family{"qwen2", "Qwen2ForCausalLM", "qwen2",
           R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
               "max_position_embeddings": 32768, "sliding_window": 4096})",
           read_qwen2, describe_qwen},
    Family{"qwen3", "Qwen3ForCausalLM", "qwen3",
           R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
               "max_position_embeddings": 32768, "sliding_window": 4096})",
           read_qwen3, describe_qwen3},
    Family{"gemma3_text", "Gemma3ForCausalLM", "gemma3",
           R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
               "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rope_theta": 1e6,
               "max_position_embeddings": 131072, "tie_word_embeddings": true, "sliding_window": 4096})",
           read_gemma3, describe_gemma3, /*norm_offset=*/1}};

// A config's fields, with nothing left to its form, so that two ways to say one model compare equal.
Json spelled_out(GptConfig c, const Family& family) {
  std::vector<int> windows(c.layers);
  for (int layer = 0; layer < c.layers; ++layer)
    windows[layer] = static_cast<int>(c.window_of(layer).left) + 1;
  c.norm = c.norm_kind();
  c.positions = c.position_kind();
  c.activation = c.activation_kind();
  c.qkv_bias = c.qkv_bias.value_or(c.bias);
  c.mlp_bias = c.mlp_bias.value_or(c.bias);
  if (family.is_gpt2()) c.qkv_bias = c.mlp_bias = c.bias = true;  // An export has zeros for those it lacks.
  if (c.window_rope_theta == 0 && c.rope_scaling == RopeScaling()) c.window_rope_theta = c.rope_theta;
  if (c.windows.empty()) c.window_rope_theta = 0;
  if (c.positions != PositionKind::rotary) c.rope_theta = c.window_rope_theta = 0;
  c.windows = windows;
  return with(config_to_json(c), {{"form", nullptr}});
}

// What would change if the config were written as this family's, and read back.
std::vector<std::string> differences(const GptConfig& config, const Family& family) {
  const Json ours = spelled_out(config, family);
  Json theirs;
  try {
    theirs = spelled_out(family.parse(family.config_json(config)), family);
  } catch (const Error& error) {
    return std::vector<std::string>(ours.size(), error.what());
  }
  std::vector<std::string> found;
  for (const auto& field : ours.items()) {
    const Json& needed = theirs[field.key()];
    if (field.value() != needed)
      found.push_back(join("its ", field.key(), " is ", excerpt(field.value()), ", not ", excerpt(needed)));
  }
  return found;
}

}  // namespace

GptConfig Family::parse(const Json& config) const {
  require(member(config, "quantization_config").is_null(), "quantized models are not supported");
  return read(with(parse_json(defaults), config)).resolved();
}

Json Family::config_json(const GptConfig& config) const {
  return with(describe(config), {{"model_type", model_type},
                                 {"architectures", Json::array({architecture})},
                                 {"vocab_size", config.vocab},
                                 {"tie_word_embeddings", config.tied}});
}

const Family& family_named(const Json& config) {
  const auto type = get<std::string>(config, "model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == type) return family;
    known += join(known.empty() ? "" : ", ", family.model_type);
  }
  fail("model_type is ", excerpt(type), ", and only these are supported: ", known);
}

const Family& family_that_holds(const GptConfig& config, std::string_view preferred) {
  const Family& nearest = *std::ranges::min_element(kFamilies, {}, [&](const Family& family) {
    return std::pair(differences(config, family).size(), family.model_type != preferred);
  });
  std::string reasons;
  for (const std::string& difference : differences(config, nearest)) reasons += "; " + difference;
  require(reasons.empty(), "cannot export this model, since no family has its form. The nearest is ",
          nearest.model_type, reasons);
  return nearest;
}

}  // namespace ft::detail
