// PEFT has an A and a B for each of q, k, v, gate and up. They are views of ours, which are joined.
#include "flashtape/models/formats/peft.h"

#include <cstring>

#include "flashtape/core/files/output.h"
#include "flashtape/core/files/safetensors.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/formats/family.h"
#include "flashtape/models/formats/weight_names.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/models/tokenizer/model.h"
#include "flashtape/models/vocabulary.h"

namespace ft::detail {
namespace {

constexpr const char* kMergeInPeft =
    "Merge it into its base model with PEFT's merge_and_unload(), and save that";
constexpr const char* kNotesKey = "flashtape.notes";
constexpr const char* kPeftPrefix = "base_model.model.";

// transformers' names for the modules of a model that has this config.
class ModuleNames {
 public:
  explicit ModuleNames(const GptConfig& config) : is_gpt2_(family_that_holds(config).is_gpt2()) {}

  bool is_gpt2() const { return is_gpt2_; }
  std::string in_block(const std::string& target) const {
    const bool in_mlp = target == "gate" || target == "up" || target == "down";
    if (!is_gpt2_) return join(in_mlp ? "mlp." : "self_attn.", target, "_proj");
    return join(in_mlp ? "mlp." : "attn.", target == "qkv" ? "c_attn" : target == "up" ? "c_fc" : "c_proj");
  }
  std::string of(const AdaptedLayer& layer, const std::string& target) const {
    const int block = std::stoi(layer.name.substr(std::strlen("block")));
    return join(kPeftPrefix, is_gpt2_ ? "transformer.h." : "model.layers.", block, ".", in_block(target));
  }
  std::string of_table(const std::string& table) const {
    return table == "head" ? "lm_head" : is_gpt2_ ? "transformer.wte" : "model.embed_tokens";
  }
  // Despite its name, this tensor holds whole rows.
  std::string of_new_rows(const std::string& table) const {
    return kPeftPrefix + of_table(table) + ".token_adapter.trainable_tokens_delta";
  }

 private:
  bool is_gpt2_;
};

// Each of PEFT's A and B by its name, as a view of the adapter's.
std::map<std::string, Tensor> peft_views(const LoraAdapter& adapter, Gpt& model) {
  const ModuleNames names(model.config());
  const int64_t rank = adapter.options.rank;
  std::map<std::string, Tensor> views;
  for (const AdaptedLayer& layer : adapted_layers(model, adapter.options)) {
    for (int64_t first = 0; const auto& [target, rows] : layer.parts) {
      const std::string module = names.of(layer, target);
      views[module + ".lora_A.weight"] =
          adapter.weights.at(layer.name + ".lora_a").slice(0, first, first + rank);
      views[module + ".lora_B.weight"] =
          adapter.weights.at(layer.name + ".lora_b").slice(0, rows.begin, rows.end);
      first += rank;
    }
  }
  return views;
}

Json read_peft_config(const Path& folder) {
  const std::string text = read_small_file(folder / kPeftConfig);
  return explaining("cannot load " + (folder / kPeftConfig).string(), [&] {
    Json config = parse_json(text);
    require(config.is_object(), "expected a JSON object, got ", excerpt(config));
    return config;
  });
}

void refuse_variants(const Json& config) {
  const auto refuse_unless = [&](bool is_plain, const char* key) {
    if (is_plain) return;
    fail("its ", key, " is ", excerpt(member(config, key)), ", which is not supported. ", kMergeInPeft);
  };
  refuse_unless(member(config, "peft_type") == "LORA", "peft_type");
  refuse_unless(get_or<std::string>(config, "bias", "none") == "none", "bias");
  for (const char* key : {"use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "use_qalora",
                          "layer_replication", "target_parameters", "alora_invocation_tokens"})
    refuse_unless(member(config, key).empty() || member(config, key) == false, key);
  // The other ways to start, such as PiSSA, change the base model too.
  const Json& start = member(config, "init_lora_weights");
  refuse_unless(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal",
                "init_lora_weights");
}

// trainable_token_indices is a list of ids for the embedding, or has one for each table. Our adapter has the
// same tokens in all tables, so where a table does not train one, it gets the base's row.
void read_token_rows(const Json& config, const SafetensorsFile& file, Gpt& model, LoraAdapter& adapter) {
  constexpr int kMostNewTokens = 1 << 16;
  const Json& given = member(config, "trainable_token_indices");
  std::map<std::string, std::vector<int32_t>> of_tables;
  std::map<int32_t, int64_t> places;
  for (const Json lists = given.is_object() ? given : Json{{"", given}}; const auto& list : lists.items()) {
    std::vector<int32_t>& ids =
        of_tables[list.key().ends_with("lm_head") && !model.config().tied ? "head" : "tokens"] = {};
    for (const Json& id : list.value()) {
      ids.push_back(static_cast<int32_t>(natural(id, model.vocab() + kMostNewTokens)));
      if (places.emplace(ids.back(), places.size()).second) adapter.new_tokens.push_back(ids.back());
    }
  }
  for (const std::string& table : token_table_names(model)) {
    const Tensor base = model.parameters().entry(table + ".weight").unpadded();
    const std::vector<int32_t>& ids = of_tables[table];
    const Tensor trained = Tensor::zeros({std::ssize(ids), base.dim(1)});
    if (!ids.empty()) file.read_into(ModuleNames(model.config()).of_new_rows(table), trained);
    const Tensor rows = adapter.weights[table + ".rows"] = Tensor::zeros({std::ssize(places), base.dim(1)});
    for (const auto& [id, place] : places) {
      const int64_t at = std::ranges::find(ids, id) - ids.begin();
      require(at < std::ssize(ids) || id < model.vocab(), "it trains token ", id,
              " in only one table, and the base model lacks that token");
      rows.select(0, place).copy_from(at < std::ssize(ids) ? trained.select(0, at) : base.select(0, id));
    }
  }
}

// transformers' name for a tensor that is no part of a low-rank update or of single tokens, or else "".
std::string name_if_whole(const std::string& name) {
  if (!name.starts_with(kPeftPrefix) || name.find(".lora_") != std::string::npos ||
      name.ends_with(".trainable_tokens_delta"))
    return "";
  return replace_all(replace_all(name.substr(std::strlen(kPeftPrefix)), ".base_layer", ""), ".token_adapter",
                     "");
}

// The targets are those that the file has tensors for, so no pattern in the config needs to be matched.
LoraOptions read_options(const Json& config, const SafetensorsFile& file, Gpt& model) {
  LoraOptions options{get<int>(config, "r"), get<double>(config, "lora_alpha")};
  if (get_or(config, "use_rslora", false))
    options.alpha = options.alpha.value_or(0) * std::sqrt(options.rank);
  const ModuleNames names(model.config());
  for (const AdaptedLayer& layer : adapted_layers(model, {})) {
    for (const auto& [target, rows] : layer.parts) {
      const auto found = file.entries().find(names.of(layer, target) + ".lora_A.weight");
      if (found == file.entries().end()) continue;
      require(found->second.shape.rank() == 2 && found->second.shape[0] == options.rank, "'", found->first,
              "' is ", found->second.shape, ", but r is ", options.rank);
      options.targets.push_back(target);
    }
  }
  require(!options.targets.empty(), "it adapts none of the base model's projections");
  return options.resolved(model);
}

}  // namespace

std::string peft_base_name(const Path& folder) {
  const Json config = read_peft_config(folder);
  return explaining("cannot load " + (folder / kPeftConfig).string(),
                    [&] { return get_or<std::string>(config, "base_model_name_or_path", ""); });
}

PeftNotes read_peft_notes(const Path& folder) {
  if (!present(folder / kPeftWeights)) return {};
  const SafetensorsFile file(folder / kPeftWeights);
  if (!file.metadata().contains(kNotesKey)) return {};
  return explaining("cannot load " + (folder / kPeftWeights).string(), [&] {
    const Json notes = parse_json(file.metadata().at(kNotesKey));
    return PeftNotes{static_cast<uint32_t>(natural(member(notes, "base_checksum"), UINT32_MAX)),
                     get<int>(notes, "context")};
  });
}

// PEFT trains a copy of each module that it saves, so such an embedding or head is no longer tied to the
// other.
std::optional<Gpt> with_whole_tensors(const Path& folder, const Gpt& base, const LoadOptions& options) {
  if (!present(folder / kPeftWeights)) return std::nullopt;
  const Json json = read_peft_config(folder);
  const SafetensorsFile file(folder / kPeftWeights);
  std::map<std::string, std::string> whole;  // the file's names, by transformers'
  for (const auto& [name, entry] : file.entries()) whole[name_if_whole(name)] = name;
  std::erase_if(whole,
                [](const auto& tensor) {  // With a resized vocabulary, PEFT saves such a module three times.
                  return tensor.first.empty() || tensor.first.ends_with(".modules_to_save.weight") ||
                         tensor.first.ends_with(".original_module.weight");
                });
  if (whole.empty()) return std::nullopt;
  return explaining("cannot load the adapter in " + folder.string(), [&] {
    refuse_variants(json);
    GptConfig config = base.config();
    const ModuleNames names(config);
    const std::string tokens = names.of_table("tokens") + ".weight",
                      head = names.of_table("head") + ".weight";
    for (const std::string& table : {tokens, head}) {
      if (!whole.contains(table)) continue;
      const Shape& shape = file.entries().at(whole[table]).shape;
      require(shape.rank() == 2 && shape[1] == config.width && shape[0] < INT32_MAX, "'", whole[table],
              "' is ", shape, ", but the model's width is ", config.width);
      config.vocab = static_cast<int>(shape[0]);
      for (const Json& module : member(json, "modules_to_save"))
        config.tied = config.tied && (!table.ends_with(module.get<std::string>() + ".weight") ||
                                      get_or(json, "ensure_weight_tying", false));
    }
    if (config.tied && whole.contains(head)) whole.emplace(tokens, whole.extract(head).mapped());

    const Family& family = family_that_holds(base.config());
    std::map<std::string, Tensor> of_base;
    for (const NamedWeight& weight : list_weights(base, family)) of_base[weight.hugging_face] = weight.view;
    of_base.emplace(head, of_base.at(tokens));
    Gpt model = blank_that_fits(config, options);
    for (const NamedWeight& weight : list_weights(model, family)) {
      const auto own = whole.extract(weight.hugging_face);
      require(own || of_base.at(weight.hugging_face).shape() == weight.view.shape(),
              "it resizes the vocabulary, but has no '", weight.hugging_face, "'");
      own ? weight.read(file, own.mapped(), family) : weight.view.copy_from(of_base.at(weight.hugging_face));
    }
    if (!whole.empty())
      fail("its tensor '", whole.begin()->second, "' has no place in the base model. ", kMergeInPeft);
    model.parameters().refresh();
    return model;
  });
}

// A module that the file leaves out, as with layers_to_transform, gets an A and a B of zeros. These change
// nothing, and neither gets a gradient while the other is zero.
LoraAdapter read_peft(const Path& folder, Gpt& model) {
  const Json json = read_peft_config(folder);
  require(present(folder / kPeftWeights), "there is no ", kPeftWeights, " in ", folder.string(),
          "; PyTorch's own format is not read. Load the adapter in PEFT, and save it again");
  const SafetensorsFile file(folder / kPeftWeights);
  return explaining("cannot load the adapter in " + folder.string(), [&] {
    refuse_variants(json);
    LoraAdapter adapter{read_options(json, file, model)};
    const int64_t rank = adapter.options.rank;
    for (const AdaptedLayer& layer : adapted_layers(model, adapter.options)) {
      adapter.weights[layer.name + ".lora_a"] = Tensor::zeros({rank * std::ssize(layer.parts), layer.in()});
      adapter.weights[layer.name + ".lora_b"] = Tensor::zeros({layer.out(), rank});
    }
    read_token_rows(json, file, model, adapter);

    const std::map<std::string, Tensor> views = peft_views(adapter, model);
    for (const auto& [name, entry] : file.entries())
      require(views.contains(name) || !name_if_whole(name).empty() ||
                  (name.ends_with(".trainable_tokens_delta") && !adapter.new_tokens.empty()),
              "its tensor '", name, "' belongs to no projection in the base model's blocks. ", kMergeInPeft);
    for (const auto& [name, view] : views) {
      const std::string module = name.substr(0, name.rfind(".lora_"));
      const bool is_left_out = !file.entries().contains(module + ".lora_A.weight") &&
                               !file.entries().contains(module + ".lora_B.weight");
      if (!is_left_out) file.read_into(name, view);
    }
    return adapter;
  });
}

void write_peft(const Path& folder, const LoraAdapter& adapter, Gpt& model, const std::string& base_name,
                uint32_t base_checksum, DType dtype) {
  const ModuleNames names(model.config());
  const LoraOptions options = adapter.options.resolved(model);
  Safetensors file{
      {},
      {{"format", "pt"},
       {kNotesKey, to_text(Json{{"base_checksum", base_checksum}, {"context", model.context()}})}}};
  for (const auto& [name, view] : peft_views(adapter, model))
    file.tensors[name] = narrowed(name, view, dtype);
  for (const std::string& table :
       adapter.new_tokens.empty() ? std::vector<std::string>() : token_table_names(model))
    file.tensors[names.of_new_rows(table)] = narrowed(table, adapter.weights.at(table + ".rows"), dtype);
  write_safetensors(folder / kPeftWeights, file);

  Json modules = Json::array(), new_tokens;
  for (const std::string& target : options.targets) {
    const std::string module = names.in_block(target);
    modules.push_back(names.is_gpt2() ? module : module.substr(module.find('.') + 1));
  }
  for (const std::string& table : token_table_names(model)) {
    if (!adapter.new_tokens.empty()) new_tokens[names.of_table(table)] = adapter.new_tokens;
  }
  const double alpha = options.alpha.value_or(0);
  Json json{{"peft_type", "LORA"},
            {"task_type", "CAUSAL_LM"},
            {"base_model_name_or_path", base_name},
            {"r", options.rank},
            {"lora_alpha", alpha == std::round(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
            {"lora_dropout", 0.0},
            {"target_modules", modules},
            {"fan_in_fan_out", names.is_gpt2()},
            {"bias", "none"},
            {"inference_mode", true}};
  if (!new_tokens.is_null()) json["trainable_token_indices"] = new_tokens;
  write_small_file(folder / kPeftConfig, to_text(json, true) + "\n");
}

}  // namespace ft::detail
