#include "flashtape/train/run/saved_model.h"

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/config_json.h"
#include "flashtape/models/formats/peft.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/models/speedrun.h"
#include "flashtape/train/run/adapter_file.h"
#include "flashtape/train/run/earlier_run.h"

namespace ft {
namespace {

using namespace detail;

// A GPT in GPT-2's or Llama's form is still stored as version 1, so that the first release reads it.
constexpr const char* kFirstVersion = "1";
constexpr const char* kVersion = "2";
constexpr const char* kConfigKey = "flashtape.config";
constexpr const char* kDescriptionKey = "flashtape.description";    // instead of a config, for a Task's model
constexpr const char* kArchitectureKey = "flashtape.architecture";  // only where that is not a Gpt
constexpr const char* kSpeedrun = "speedrun";
constexpr const char* kTokenizerKey = "flashtape.tokenizer";
constexpr const char* kCompanionPrefix = "flashtape.file.";

void require_readable(const SafetensorsFile& file) {
  const auto& metadata = file.metadata();
  require(metadata.contains(kVersionKey), "it was not saved by Flashtape");
  const std::string& version = metadata.at(kVersionKey);
  require(version == kFirstVersion || version == kVersion, "its format is version ", version,
          ", and this Flashtape reads versions up to ", kVersion);
}

std::shared_ptr<LanguageModel> blank_model(const SafetensorsFile& file, const GptConfig& config,
                                           const LoadOptions& options) {
  if (!file.metadata().contains(kArchitectureKey))
    return std::make_shared<Gpt>(blank_that_fits(config, options));
  const std::string& architecture = file.metadata().at(kArchitectureKey);
  require(architecture == kSpeedrun, "its architecture, ", excerpt(architecture),
          ", is unknown to this Flashtape");
  const random::ScopedState restore_on_exit;
  return std::make_shared<Speedrun>(config, options.device, options.dtype);
}

GptConfig stored_config(const SafetensorsFile& file) {
  require_readable(file);
  require(!file.metadata().contains(kDescriptionKey),
          "its model is defined by the program that trained it; make the model there, and call "
          "parameters().load");
  require(file.metadata().contains(kConfigKey), "it was not saved by Flashtape");
  return config_from_text(file.metadata().at(kConfigKey));
}

SavedLanguageModel restore_whole(const SafetensorsFile& file, const GptConfig& config,
                                 const LoadOptions& options) {
  int64_t elements = 0;
  for (const auto& [name, entry] : file.entries()) {
    if (!name.starts_with(kOptimizerPrefix)) elements += entry.shape.numel();
  }
  require_enough_weights(config, elements);
  SavedLanguageModel saved{blank_model(file, config, options)};
  saved.model->parameters().load(file);
  return saved;
}

// Returns the folder's file if Flashtape wrote it, and nothing for a Hugging Face folder. Throws if it is
// neither.
std::optional<SafetensorsFile> open_own_file(const Path& folder) {
  const bool configured = present(folder / "config.json");
  if (!holds_model(folder) || !(configured || present(folder / kModelFile))) refuse_as_model(folder);
  std::optional<SafetensorsFile> file = own_file_in(folder);
  require(file || configured, "cannot load ", (folder / kModelFile).string(),
          ": it was not saved by Flashtape, and has no config.json beside it");
  return file;
}

bool is_peft_folder(const Path& folder) { return !holds_model(folder) && present(folder / kPeftConfig); }

bool has_tokenizer_files(const Path& folder) {
  return present(folder / "tokenizer.json") ||
         (present(folder / "vocab.json") && present(folder / "merges.txt"));
}

}  // namespace

const GptConfig& SavedLanguageModel::config() const {
  if (const auto* gpt = dynamic_cast<const Gpt*>(model.get())) return gpt->config();
  if (const auto* speedrun = dynamic_cast<const Speedrun*>(model.get())) return speedrun->config();
  fail("only a Gpt or a Speedrun can be saved whole; for another model, use parameters().save");
}

void detail::require_fit(const LanguageModel& model, const std::optional<Tokenizer>& tokenizer) {
  if (!tokenizer) return;
  require(tokenizer->fits(model.vocab()), "the tokenizer has ", tokenizer->size(),
          " tokens, but the model only ", model.vocab());
}

SavedModel detail::as_gpt(const SavedLanguageModel& saved, std::string_view otherwise) {
  require(saved.is_gpt(), otherwise);
  return {dynamic_cast<const Gpt&>(*saved.model), saved.tokenizer, saved.companions};
}

Safetensors detail::contents_of(const SavedLanguageModel& saved) {
  const GptConfig& config = saved.config();
  require_fit(*saved.model, saved.tokenizer);
  if (saved.is_gpt() && !saved.adapter)
    dynamic_cast<const Gpt&>(*saved.model).require_as_configured("save", /*may_be_split=*/true);
  Safetensors file = saved.adapter ? adapter_contents(as_gpt(saved).model, *saved.adapter)
                                   : saved.model->parameters().to_safetensors();
  file.metadata[kVersionKey] = field_beyond_form(config).empty() && !saved.adapter ? kFirstVersion : kVersion;
  file.metadata[kConfigKey] = config_to_text(config);
  if (!saved.is_gpt()) file.metadata[kArchitectureKey] = kSpeedrun;
  if (saved.tokenizer) file.metadata[kTokenizerKey] = saved.tokenizer->json();
  for (const auto& [name, text] : saved.companions.texts) file.metadata[kCompanionPrefix + name] = text;
  return file;
}

Safetensors detail::contents_of(const Model& model) {
  Safetensors file = model.parameters().to_safetensors();
  file.metadata = {{kVersionKey, kVersion}, {kDescriptionKey, model.description()}};
  return file;
}

void detail::restore_into(const Model& model, const SafetensorsFile& file) {
  require_readable(file);
  require(file.metadata().contains(kDescriptionKey),
          "it is a run of `flashtape train`, and not of this program");
  const std::string& stored = file.metadata().at(kDescriptionKey);
  require(stored == model.description(), "its model is \"", stored, "\", but this program makes \"",
          model.description(), "\"");
  model.parameters().load(file);
}

SavedLanguageModel detail::restore(const SafetensorsFile& file, const Path& folder,
                                   const LoadOptions& options) {
  const auto& metadata = file.metadata();
  const GptConfig config = with_options(stored_config(file), options);
  SavedLanguageModel saved = metadata.contains(kAdapterKey) ? restore_adapted(file, folder, config, options)
                                                            : restore_whole(file, config, options);
  if (metadata.contains(kTokenizerKey)) saved.tokenizer = Tokenizer::from_json(metadata.at(kTokenizerKey));
  saved.companions = companions_in(file);
  add_what_the_run_knows(saved, file, folder);
  require_fit(*saved.model, saved.tokenizer);
  return saved;
}

CompanionFiles detail::companions_in(const SafetensorsFile& file) {
  CompanionFiles companions;
  for (const std::string name : CompanionFiles::kNames) {
    if (file.metadata().contains(kCompanionPrefix + name))
      companions.add(name, file.metadata().at(kCompanionPrefix + name));
  }
  return companions;
}

void save_model(const Path& folder, const SavedModel& saved) {
  save_language_model(folder, {std::make_shared<Gpt>(saved.model), saved.tokenizer, saved.companions});
}

void save_language_model(const Path& folder, const SavedLanguageModel& saved) {
  const Safetensors contents = contents_of(saved);  // Ranks that split the model all take part in this.
  if (saved.model->parameters().tensor_ranks().rank() != 0) return;
  if (saved.adapter) {
    Transaction with_its_base(folder / kModelFile);
    KeptBase(saved.adapter->base).write(folder);
    write_safetensors(folder / kModelFile, contents);
    return with_its_base.commit();
  }
  make_folder(folder);
  write_safetensors(folder / kModelFile, contents);
}

bool holds_model(const Path& folder) { return present(folder / kModelFile) || present(folder / kShardIndex); }

SavedModel load_model(const Path& folder, const LoadOptions& options) {
  return as_gpt(load_language_model(folder, options),
                folder.string() + " holds a speedrun model, which is no Gpt; use load_language_model");
}

std::optional<SafetensorsFile> detail::own_file_in(const Path& folder) {
  if (!present(folder / kModelFile)) return std::nullopt;
  SafetensorsFile file(folder / kModelFile);
  return file.metadata().contains(kVersionKey) ? std::optional(std::move(file)) : std::nullopt;
}

Path detail::folder_of_model(const Path& path) {
  return path.filename() == kModelFile && std::filesystem::is_regular_file(path) ? path.parent_path() / "."
                                                                                 : path;
}

GptConfig load_config(const Path& path, const LoadOptions& options) {
  const Path folder = folder_of_model(path);
  Transaction::finish(folder / kModelFile);
  if (is_peft_folder(folder)) return load_config(find_base(folder, options.base), options);
  const std::optional<SafetensorsFile> file = open_own_file(folder);
  return explaining("cannot load " + folder.string(), [&] {
    require(!file || !file->metadata().contains(kArchitectureKey), "it is a speedrun model, which is no Gpt");
    return with_options(
        file ? stored_config(*file) : parse_hugging_face_config(read_small_file(folder / "config.json")),
        options);
  });
}

SavedLanguageModel load_language_model(const Path& path, const LoadOptions& options) {
  const Path folder = folder_of_model(path);
  Transaction::finish(folder / kModelFile);
  if (is_peft_folder(folder)) {
    SavedLanguageModel saved = load_peft(folder, options);
    explaining("cannot load " + folder.string(), [&] { require_fit(*saved.model, saved.tokenizer); });
    return saved;
  }
  if (const std::optional<SafetensorsFile> file = open_own_file(folder))
    return explaining("cannot load " + (folder / kModelFile).string(),
                      [&] { return restore(*file, folder, options); });
  SavedLanguageModel saved{std::make_shared<Gpt>(read_hugging_face(folder, options)), std::nullopt,
                           CompanionFiles::load(folder)};
  if (options.with_tokenizer && has_tokenizer_files(folder)) saved.tokenizer = Tokenizer::load(folder);
  explaining("cannot load " + folder.string(), [&] { require_fit(*saved.model, saved.tokenizer); });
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

}  // namespace ft
