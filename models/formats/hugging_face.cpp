// Reading copies transformers' tensors into views of our parameters, and writing copies out of them.
#include "flashtape/models/formats/hugging_face.h"

#include <cstring>

#include "flashtape/core/files/output.h"
#include "flashtape/core/files/safetensors.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/models/formats/weight_names.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/ops/arithmetic/arithmetic.h"

namespace ft::detail {
namespace {

constexpr const char* kHead = "lm_head.weight";

// A model that was saved without its head has no such prefix on its tensors' names.
std::string without_prefix(const std::string& name) {
  for (const std::string_view prefix : {"transformer.", "model."}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

std::string embedding_name(const Family& family) {
  return family.is_gpt2() ? "wte.weight" : "embed_tokens.weight";
}

// Older versions of transformers stored these beside the weights.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

// Whether the files hold a head that differs from the embedding. transformers then uses it, even if the
// config says that the two are tied.
bool has_head_of_its_own(const std::vector<SafetensorsFile>& files, const Family& family) {
  const auto read = [&](const std::string& wanted) {
    for (const SafetensorsFile& file : files) {
      for (const auto& [name, entry] : file.entries()) {
        if (without_prefix(name) == wanted) return file.read(name);
      }
    }
    return Tensor();
  };
  Tensor head = read(kHead), tokens = head.defined() ? read(embedding_name(family)) : Tensor();
  if (!tokens.defined()) return false;
  if (head.dtype() != tokens.dtype()) head = head.to(DType::f32), tokens = tokens.to(DType::f32);
  return head.shape() != tokens.shape() || std::memcmp(head.raw(), tokens.raw(), head.bytes()) != 0;
}

void read_weights(const std::vector<SafetensorsFile>& files, const Family& family, const Gpt& model) {
  std::map<std::string, NamedWeight> unread;
  for (const NamedWeight& weight : list_weights(model, family))
    unread[without_prefix(weight.hugging_face)] = weight;
  const std::string embedding = embedding_name(family);
  for (const SafetensorsFile& file : files) {
    for (const auto& [name, entry] : file.entries()) {
      if (is_buffer(name)) continue;
      const std::string place = model.config().tied && name == kHead ? embedding : without_prefix(name);
      if (place == embedding && !unread.contains(place)) continue;  // a tied tensor may be stored twice
      const auto found = unread.extract(place);
      require(!found.empty(), "its config has no place for the tensor '", name, "'");
      found.mapped().read(file, name, family);
    }
  }
  if (!unread.empty()) fail("it has no '", unread.begin()->first, "'");
  model.parameters().refresh();
}

}  // namespace

GptConfig parse_hugging_face_config(std::string_view text) {
  return explaining("the config is unusable", [&] {
    const Json json = parse_json(text);
    return family_named(json).parse(json);
  });
}

OpenedModel open_hugging_face(const Path& folder, const LoadOptions& options, Weights weights) {
  const std::string text = read_small_file(folder / "config.json"),
                    failure = "cannot load " + folder.string();
  GptConfig config = explaining("cannot load " + (folder / "config.json").string(),
                                [&] { return parse_hugging_face_config(text); });
  const Family& family = family_named(parse_json(text));
  std::vector<Path> paths =
      weights == Weights::needed || holds_model(folder) ? safetensors_files(folder) : std::vector<Path>();
  if (weights == Weights::optional && !std::ranges::all_of(paths, present)) paths.clear();
  const std::vector<SafetensorsFile> files(paths.begin(), paths.end());
  explaining(failure, [&] {
    if (weights == Weights::needed) require_enough_weights(config, files);
    config.tied = config.tied && !has_head_of_its_own(files, family);
  });
  SavedLanguageModel saved{.companions = CompanionFiles::load(folder)};
  if (options.with_tokenizer && has_tokenizer_files(folder)) saved.tokenizer = Tokenizer::load(folder);

  return [=, &family](const LoadOptions& wanted) {
    return explaining(failure, [&] {
      const auto model = std::make_shared<Gpt>(blank_that_fits(with_options(config, wanted), wanted));
      if (!dry_run()) read_weights(files, family, *model);
      return with_model(saved, model);
    });
  };
}

void write_weights_and_config(const Path& folder, const Gpt& model, const CompanionFiles& companions,
                              std::optional<int32_t> start_token, std::optional<int32_t> end_token,
                              DType dtype) {
  require(dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16,
          "an export's weights are f32, bf16 or f16, not ", dtype);
  model.require_as_configured("export");
  const Family& family = family_that_holds(model.config(), companions.model_type());
  Safetensors file;
  for (const NamedWeight& weight : list_weights(model, family)) {
    const bool is_offset = weight.is_norm && family.norm_offset != 0;
    const Tensor values = is_offset ? (weight.view - family.norm_offset).value() : weight.as_stored();
    file.tensors[weight.hugging_face] = narrowed(weight.hugging_face, values, dtype);
  }
  write_safetensors(folder / kModelFile, file);

  Json config = family.config_json(model.config());
  config.update({{"bos_token_id", or_null(start_token)},
                 {"eos_token_id", or_null(end_token)},
                 {"pad_token_id", nullptr}});
  if (companions.texts.contains("config.json")) {
    const Json original = parse_json(companions.texts.at("config.json"));
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"})
      config[key] = get_or(original, key, config[key]);
    if (original.contains(CompanionFiles::kRecipeKey))
      config[CompanionFiles::kRecipeKey] = original[CompanionFiles::kRecipeKey];
  }
  // Without a version from this one on, transformers takes a large tokenizer for a faulty one of Mistral's.
  config["transformers_version"] = "5.0.0";
  config["torch_dtype"] = config["dtype"] = dtype == DType::f32    ? "float32"
                                            : dtype == DType::bf16 ? "bfloat16"
                                                                   : "float16";
  write_small_file(folder / "config.json", to_text(config, true) + "\n");
}

}  // namespace ft::detail
