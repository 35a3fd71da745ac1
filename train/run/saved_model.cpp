#include "flashtape/train/run/saved_model.h"

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/train/run/model_file.h"
#include "flashtape/train/run/run_folder.h"

namespace ft {
namespace {

using namespace detail;

constexpr const char* kVersion = "1";
constexpr const char* kVersionKey = "flashtape.version";
constexpr const char* kConfigKey = "flashtape.config";
constexpr const char* kTokenizerKey = "flashtape.tokenizer";

// Calls f(name, field) for each that is stored, but for the form.
template <class Config, class F>
void for_each_field(Config& c, const F& f) {
  f("layers", c.layers), f("heads", c.heads), f("width", c.width), f("context", c.context),
      f("vocab", c.vocab);
  f("bias", c.bias), f("hidden", c.hidden), f("tied", c.tied), f("norm_epsilon", c.norm_epsilon);
  f("erf_gelu", c.erf_gelu), f("kv_heads", c.kv_heads), f("head_size", c.head_size),
      f("rope_theta", c.rope_theta);
}

std::string serialize(const GptConfig& config) {
  Json json{{"form", name_of(config.form)}};
  for_each_field(config, [&](const char* name, const auto& field) { json[name] = field; });
  return to_text(json);
}

GptConfig deserialize(std::string_view text, const LoadOptions& options) {
  const Json json = parse_json(text);
  GptConfig config{.dropout = options.dropout,
                   .attention = options.attention,
                   .recompute = options.recompute,
                   .form = parse_form(get<std::string>(json, "form"))};
  for_each_field(config, [&]<class T>(const char* name, T& field) { field = get<T>(json, name); });
  return config;
}

void require_fit(const SavedModel& saved) {
  if (!saved.tokenizer) return;
  require(saved.tokenizer->size() <= saved.model.config().vocab, "the tokenizer has ",
          saved.tokenizer->size(), " tokens, but the model only ", saved.model.config().vocab);
}

bool has_tokenizer_files(const Path& folder) {
  return present(folder / "tokenizer.json") ||
         (present(folder / "vocab.json") && present(folder / "merges.txt"));
}

// A file that is too damaged to tell is taken for ours, unless a config.json lies beside it.
bool holds_own_model(const Path& folder) {
  if (RunFolder(folder).has_files_of_a_run()) return true;
  if (!present(folder / kModelFile)) return false;
  try {
    return SafetensorsFile(folder / kModelFile).metadata().contains(kVersionKey);
  } catch (const Error&) {
    return !present(folder / "config.json");
  }
}

void write_tokenizer_files(const Path& folder, const Tokenizer& tokenizer, int context) {
  // Under GPT2Tokenizer, transformers 5 would discard any pre-tokenizer but GPT-2's.
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
              {"model_max_length", context},
              {"model_input_names", {"input_ids", "attention_mask"}},
              {"clean_up_tokenization_spaces", false}};
  if (tokenizer.end_of_text()) config["bos_token"] = config["eos_token"] = kEndOfText;
  write_small_file(folder / "tokenizer.json", tokenizer.json());
  write_small_file(folder / "tokenizer_config.json", to_text(config, true) + "\n");
}

}  // namespace

Safetensors detail::contents_of(const SavedModel& saved) {
  require_fit(saved);
  const GptConfig& config = saved.model.config();
  Safetensors file{{}, {{kVersionKey, kVersion}, {kConfigKey, serialize(config)}}, true};
  if (saved.tokenizer) file.metadata[kTokenizerKey] = saved.tokenizer->json();
  for (const Parameters::Entry& entry : saved.model.parameters().entries())
    file.tensors[entry.name] = without_padding(config, entry.name, entry.master);
  return file;
}

SavedModel detail::restore(const SafetensorsFile& file, const LoadOptions& options) {
  const auto& metadata = file.metadata();
  require(metadata.contains(kVersionKey) && metadata.contains(kConfigKey), "it was not saved by Flashtape");
  require(metadata.at(kVersionKey) == kVersion, "its format is version ", metadata.at(kVersionKey),
          ", and this Flashtape reads version ", kVersion);
  const GptConfig config = deserialize(metadata.at(kConfigKey), options);
  int64_t elements = 0;
  size_t tensors = 0;
  for (const auto& [name, entry] : file.entries()) {
    if (!name.starts_with(kOptimizerPrefix)) elements += entry.shape.numel(), ++tensors;
  }
  require_enough_weights(config, elements);

  SavedModel saved{Gpt::blank(config, options.device, options.dtype)};
  const Parameters& parameters = saved.model.parameters();
  for (const Parameters::Entry& entry : parameters.entries())
    file.read_into(entry.name, without_padding(config, entry.name, entry.master));
  require(tensors == parameters.entries().size(), "it has ", tensors, " tensors, but its config describes ",
          parameters.entries().size());
  parameters.refresh();
  if (metadata.contains(kTokenizerKey)) saved.tokenizer = Tokenizer::from_json(metadata.at(kTokenizerKey));
  require_fit(saved);
  return saved;
}

void save_model(const Path& folder, const SavedModel& saved) {
  make_folder(folder);
  write_safetensors(folder / kModelFile, contents_of(saved));
}

bool holds_model(const Path& folder) { return present(folder / kModelFile) || present(folder / kShardIndex); }

SavedModel load_model(const Path& folder, const LoadOptions& options) {
  if (folder.filename() == kModelFile && std::filesystem::is_regular_file(folder))
    return load_model(folder.parent_path() / ".", options);
  Transaction::finish(folder / kModelFile);
  const bool configured = present(folder / "config.json");
  if (!holds_model(folder) || !(configured || present(folder / kModelFile))) refuse_as_model(folder);
  if (present(folder / kModelFile)) {
    const SafetensorsFile file(folder / kModelFile);
    if (!configured || file.metadata().contains(kVersionKey))
      return explaining("cannot load " + (folder / kModelFile).string(),
                        [&] { return restore(file, options); });
  }
  SavedModel saved{read_hugging_face(folder, options)};
  if (options.with_tokenizer && has_tokenizer_files(folder)) saved.tokenizer = Tokenizer::load(folder);
  explaining("cannot load " + folder.string(), [&] { require_fit(saved); });
  return saved;
}

Tokenizer load_tokenizer(const Path& path) {
  Transaction::finish(path / kModelFile);
  if (!present(path / kModelFile) || has_tokenizer_files(path)) return Tokenizer::load(path);
  const SafetensorsFile file(path / kModelFile);
  require(file.metadata().contains(kTokenizerKey), "the model in ", path.string(), " has no tokenizer");
  return explaining("cannot load " + (path / kModelFile).string(),
                    [&] { return Tokenizer::from_json(file.metadata().at(kTokenizerKey)); });
}

void export_model(const Path& folder, const SavedModel& saved) {
  require_fit(saved);
  Transaction transaction(folder / kModelFile);
  require(
      !holds_own_model(folder), folder.string(),
      " holds a run or one of Flashtape's own models, which an export would destroy; choose another folder");
  require(weight_and_config_files(folder) != std::vector{folder / "config.json"}, folder.string(),
          " has a config.json that is no model's, which an export would destroy; choose another folder");
  for (const Path& old : all_model_files(folder)) remove_file(old);
  write_weights_and_config(folder, saved.model,
                           saved.tokenizer ? saved.tokenizer->end_of_text() : std::nullopt);
  if (saved.tokenizer) write_tokenizer_files(folder, *saved.tokenizer, saved.model.config().context);
  transaction.commit();
}

}  // namespace ft
