// One list says which view of our parameters each of transformers' tensors is. Reading copies into those
// views, and writing copies out of them.
#include "flashtape/models/formats/hugging_face.h"

#include <cstring>

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/core/files/safetensors.h"
#include "flashtape/models/formats/hugging_face_config.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/models/gpt_config_table.h"

namespace ft {
namespace {

using namespace detail;

constexpr const char* kHead = "lm_head.weight";

// By their names in transformers, less the prefix of the form.
class Views {
 public:
  explicit Views(const Gpt& model) : config_(model.config()) {
    for (const Parameters::Entry& entry : model.parameters().entries()) ours_[entry.name] = entry.unpadded();
    config_.form == Form::gpt2 ? list_gpt2() : list_llama();
    if (!config_.tied) theirs[kHead] = ours_.at("head.weight");
  }

  std::map<std::string, Tensor> theirs;

 private:
  void list_gpt2() {
    // Their linear weights are [in, out], and every layer has a bias.
    const auto layer = [&](const std::string& their, const std::string& our) {
      const Tensor& weight = ours_.at(our + ".weight");
      theirs[their + ".weight"] = weight.transpose(0, -1);
      theirs[their + ".bias"] = config_.bias ? ours_.at(our + ".bias") : Tensor::zeros({weight.dim(0)});
    };
    theirs["wte.weight"] = ours_.at("tokens.weight");
    theirs["wpe.weight"] = ours_.at("positions.weight");
    layer("ln_f", "final_norm");
    for (int i = 0; i < config_.layers; ++i) {
      const std::string their = join("h.", i, "."), our = join("block", i, ".");
      layer(their + "ln_1", our + "attention_norm");
      layer(their + "attn.c_attn", our + "qkv");
      layer(their + "attn.c_proj", our + "attention_out");
      layer(their + "ln_2", our + "mlp_norm");
      layer(their + "mlp.c_fc", our + "mlp_up");
      layer(their + "mlp.c_proj", our + "mlp_down");
    }
  }

  void list_llama() {
    // Their layer is `rows` of the outputs of ours, from `first` on; by default, all.
    const auto layer = [&](const std::string& their, const std::string& our, int first = 0, int rows = 0) {
      for (const char* kind : {".weight", ".bias"}) {
        if (!ours_.contains(our + kind)) continue;
        const Tensor& whole = ours_.at(our + kind);
        theirs[their + kind] = rows == 0 ? whole : whole.slice(0, first, first + rows);
      }
    };
    const int q = config_.heads * config_.head_size, kv = config_.kv_heads * config_.head_size;
    layer("embed_tokens", "tokens");
    layer("norm", "final_norm");
    for (int i = 0; i < config_.layers; ++i) {
      const std::string their = join("layers.", i, "."), our = join("block", i, ".");
      layer(their + "input_layernorm", our + "attention_norm");
      layer(their + "self_attn.q_proj", our + "qkv", 0, q);
      layer(their + "self_attn.k_proj", our + "qkv", q, kv);
      layer(their + "self_attn.v_proj", our + "qkv", q + kv, kv);
      layer(their + "self_attn.o_proj", our + "attention_out");
      layer(their + "post_attention_layernorm", our + "mlp_norm");
      layer(their + "mlp.gate_proj", our + "mlp_up", 0, config_.hidden);
      layer(their + "mlp.up_proj", our + "mlp_up", config_.hidden, config_.hidden);
      layer(their + "mlp.down_proj", our + "mlp_down");
    }
  }

  const GptConfig& config_;
  std::map<std::string, Tensor> ours_;
};

std::string prefix_of(Form form) { return form == Form::gpt2 ? "transformer." : "model."; }

// Older versions of transformers stored these beside the weights.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

// Whether the files hold a head that differs from the embedding. transformers then uses it, even if the
// config says that the two are tied.
bool has_head_of_its_own(const std::vector<SafetensorsFile>& files, const std::string& prefix,
                         const std::string& embedding) {
  const auto read = [&](std::initializer_list<std::string> names) {
    for (const SafetensorsFile& file : files) {
      for (const std::string& name : names) {
        if (file.entries().contains(name)) return file.read(name).to(DType::f32);
      }
    }
    return Tensor();
  };
  const Tensor head = read({kHead}),
               tokens = head.defined() ? read({prefix + embedding, embedding}) : Tensor();
  if (!tokens.defined()) return false;
  return head.shape() != tokens.shape() || std::memcmp(head.raw(), tokens.raw(), head.bytes()) != 0;
}

}  // namespace

Gpt read_hugging_face(const Path& folder, const LoadOptions& options) {
  Transaction::finish(folder / kModelFile);
  const std::string text = read_small_file(folder / "config.json");
  GptConfig config = explaining("cannot load " + (folder / "config.json").string(),
                                [&] { return parse_hugging_face_config(text); });
  config.attention = options.attention;
  config.dropout = options.dropout;
  config.recompute = options.recompute;
  const std::vector<Path> paths = safetensors_files(folder);
  const std::vector<SafetensorsFile> files(paths.begin(), paths.end());

  return explaining("cannot load " + folder.string(), [&] {
    int64_t elements = 0;
    for (const SafetensorsFile& file : files) {
      for (const auto& [name, entry] : file.entries()) elements += entry.shape.numel();
    }
    require_enough_weights(config, elements);
    const std::string prefix = prefix_of(config.form);
    const std::string embedding = config.form == Form::gpt2 ? "wte.weight" : "embed_tokens.weight";
    config.tied = config.tied && !has_head_of_its_own(files, prefix, embedding);
    Gpt model = Gpt::blank(config, options.device, options.dtype);
    Views views(model);
    for (const SafetensorsFile& file : files) {
      for (const auto& [name, entry] : file.entries()) {
        if (is_buffer(name)) continue;
        std::string place = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
        if (config.tied && place == kHead) place = embedding;
        if (place == embedding && !views.theirs.contains(place))
          continue;  // a tied tensor may be stored twice
        const auto view = views.theirs.extract(place);
        require(!view.empty(), "its config has no place for the tensor '", name, "'");
        file.read_into(name, view.mapped());
      }
    }
    if (!views.theirs.empty()) fail("it has no '", views.theirs.begin()->first, "'");
    model.parameters().refresh();
    return model;
  });
}

void detail::write_weights_and_config(const Path& folder, const Gpt& model,
                                      std::optional<int32_t> end_of_text) {
  model.require_as_configured("export");
  const std::string field = field_beyond_form(model.config());
  require(field.empty(), "cannot export this model: its ", field, " is not that of transformers' ",
          name_of(model.config().form), " models");
  Safetensors file;
  const Views views(model);
  for (const auto& [name, view] : views.theirs)
    file.tensors[name == kHead ? name : prefix_of(model.config().form) + name] = view;
  write_safetensors(folder / kModelFile, file);
  write_small_file(folder / "config.json", hugging_face_config(model.config(), end_of_text));
}

void write_hugging_face(const Path& folder, const Gpt& model, std::optional<int32_t> end_of_text) {
  Transaction transaction(folder / kModelFile);
  for (const Path& old : weight_and_config_files(folder)) remove_file(old);
  write_weights_and_config(folder, model, end_of_text);
  transaction.commit();
}

}  // namespace ft
