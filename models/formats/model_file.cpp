#include "flashtape/models/formats/model_file.h"

#include <typeinfo>

#include "flashtape/models/config_json.h"
#include "flashtape/models/formats/adapter_file.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/models/speedrun.h"

namespace ft::detail {
namespace {

constexpr const char *kArchitectureKey = "flashtape.architecture", *kSpeedrun = "speedrun";
constexpr const char* kSizesKey = "flashtape.sizes";

// Returns the model that the file describes, with any weights.
std::shared_ptr<LanguageModel> blank_model(const ModelFile& file, const LoadOptions& options) {
  const random::ScopedState restore_on_exit;
  std::shared_ptr<LanguageModel> model;
  if (options.make) {
    model = make_own_model(options, std::max(file.size("context"), options.context));
  } else {
    const GptConfig config = with_options(config_from_text(file.metadata.at(kConfigKey)), options);
    require_enough_weights(config, {file.tensors});
    if (!file.has(kArchitectureKey)) return std::make_shared<Gpt>(blank_that_fits(config, options));
    require(file.metadata.at(kArchitectureKey) == kSpeedrun, "its architecture, ",
            excerpt(file.metadata.at(kArchitectureKey)), ", is unknown to this Flashtape");
    model = std::make_shared<Speedrun>(config, options.device, options.dtype);
  }
  model->grow_vocab(file.size("vocab"));
  // A description may give the context, which is allowed to grow.
  const bool has_grown = file.size("context") > 0 && model->context() > file.size("context");
  if (options.make && file.has(kDescriptionKey) && !has_grown) file.require_description_of(*model);
  if (!options.make) return model;
  for (const Parameters::Entry& entry : model->parameters().entries()) {
    const auto stored = file.tensors.entries().find(entry.name);
    require(
        !has_grown || stored == file.tensors.entries().end() || stored->second.shape == entry.whole_shape(),
        "the model reads at most the ", file.size("context"), " tokens that it was trained with, since '",
        entry.name, "' depends on the context");
  }
  return model;
}

}  // namespace

bool has_files_of_a_run(const Path& folder) {
  return present(folder / kRunLock) && present(folder / kRunConfig);
}

bool run_holds(const Path& run_folder, const Path& model_folder) {
  return std::ranges::any_of(std::array{".", "best", "previous"},
                             [&](const char* name) { return same_file(run_folder / name, model_folder); });
}

Json recipe_among(const Json& settings, bool for_chats) {
  constexpr std::array kOfTheOptimizer{
      "preset", "depth", "optimizer", "learning_rate", "schedule", "final_rate_fraction",
      "beta1",  "beta2", "clip",      "muon_scale"};
  // These were chosen for a text, and chats have defaults of their own.
  constexpr std::array kOfTheText{"context", "batch", "accumulate", "shuffle", "dropout", "weight_decay"};
  Json recipe = Json::object();
  const auto copy = [&](const char* key) {
    if (settings.contains(key)) recipe[key] = settings[key];
  };
  std::ranges::for_each(kOfTheOptimizer, copy);
  if (!for_chats) std::ranges::for_each(kOfTheText, copy);
  return recipe;
}

Json recipe_to_keep(const Json& settings) {
  Json recipe = recipe_among(settings, settings.contains("chat_format"));
  if (!settings.contains("init")) recipe.emplace("preset", "tiny");
  if (member(recipe, "preset") != "modern" && member(recipe, "preset") != "speedrun") recipe.erase("depth");
  return recipe;
}

ModelFile::ModelFile(SafetensorsFile opened, Path own_folder)
    : tensors(std::move(opened)),
      folder(std::move(own_folder)),
      metadata(upgraded(tensors.metadata(), folder)) {}

std::optional<ModelFile> ModelFile::in(const Path& folder) {
  if (!present(folder / kModelFile)) return std::nullopt;
  const SafetensorsFile file(folder / kModelFile);
  if (!file.metadata().contains(kVersionKey)) return std::nullopt;
  return explaining("cannot load " + (folder / kModelFile).string(), [&] { return ModelFile(file, folder); });
}

int ModelFile::size(const char* name) const {
  return has(kSizesKey) ? static_cast<int>(natural(member(parse_json(metadata.at(kSizesKey)), name), 1 << 24))
                        : 0;
}

void ModelFile::require_description_of(const Model& model) const {
  const std::string& stored = metadata.at(kDescriptionKey);
  require(stored == model.description(), "its model is \"", stored, "\", but this program makes \"",
          model.description(), "\"");
}

CompanionFiles companions_in(const Metadata& metadata) {
  CompanionFiles companions;
  for (const std::string name : CompanionFiles::kNames) {
    if (metadata.contains(kCompanionPrefix + name))
      companions.add(name, metadata.at(kCompanionPrefix + name));
  }
  return companions;
}

Safetensors contents_of(const Model& model, const SavedLanguageModel& saved) {
  const auto* language_model = dynamic_cast<const LanguageModel*>(&model);
  Safetensors file = saved.adapter && language_model != nullptr
                         ? adapter_contents(*language_model, *saved.adapter)
                         : model.parameters().to_safetensors();
  Metadata& metadata = file.metadata;
  metadata[kVersionKey] = kVersion;
  const bool is_gpt = typeid(model) == typeid(Gpt);
  const GptConfig* config = config_of(model);
  if (config == nullptr ||
      (is_gpt && !saved.adapter && !dynamic_cast<const Gpt&>(model).is_as_configured())) {
    metadata[kDescriptionKey] = model.description();
  } else {
    metadata[kConfigKey] = config_to_text(*config);
    if (!is_gpt) metadata[kArchitectureKey] = kSpeedrun;
  }
  if (language_model != nullptr)
    metadata[kSizesKey] =
        to_text(Json{{"vocab", language_model->vocab()}, {"context", language_model->context()}});
  if (saved.tokenizer) metadata[kTokenizerKey] = saved.tokenizer->json();
  for (const auto& [name, text] : saved.companions.texts) metadata[kCompanionPrefix + name] = text;
  return file;
}

OpenedModel open_model(const ModelFile& file, const LoadOptions& options, Weights weights) {
  require(options.make || file.has(kConfigKey) || file.has(kDescriptionKey), "it was not saved by Flashtape");
  require(options.make || file.has(kConfigKey),
          "its model is defined by the program that trained it; use that program's commands. In C++, set "
          "LoadOptions::make, or make the model and call parameters().load");
  SavedLanguageModel saved{.companions = companions_in(file.metadata)};
  if (file.has(kTokenizerKey)) saved.tokenizer = Tokenizer::from_json(file.metadata.at(kTokenizerKey));
  const OpenedModel adapted = file.has(kAdapterKey) ? open_adapter(file, options, weights) : nullptr;

  return [=, make = options.make](LoadOptions wanted) {
    wanted.make = make;
    const char* whose = make && !file.has(kDescriptionKey) ? ", which another program has made" : "";
    return explaining(join("cannot load ", (file.folder / kModelFile).string(), whose), [&] {
      SavedLanguageModel loaded = adapted ? adapted(wanted) : SavedLanguageModel{blank_model(file, wanted)};
      if (!adapted) loaded.model->parameters().load(file.tensors);
      return with_model({{}, saved.tokenizer, saved.companions, loaded.adapter}, loaded.model);
    });
  };
}

SavedLanguageModel outline_of(const OpenedModel& opened, const LoadOptions& options) {
  const memory::DryRun dry_run;
  return opened(options);
}

void require_fit(const LanguageModel& model, const std::optional<Tokenizer>& tokenizer) {
  if (!tokenizer) return;
  require(tokenizer->fits(model.vocab()), "the tokenizer has ", tokenizer->size(),
          " tokens, but the model only ", model.vocab());
}

SavedLanguageModel with_model(SavedLanguageModel saved, std::shared_ptr<LanguageModel> model) {
  require_fit(*model, saved.tokenizer);
  saved.model = std::move(model);
  return saved;
}

std::shared_ptr<LanguageModel> make_own_model(const LoadOptions& options, int context) {
  auto model =
      std::dynamic_pointer_cast<LanguageModel>(options.make({options.device, options.dtype, context}));
  require(model != nullptr,
          "a tokenizer, --data and --lora need a LanguageModel, which this program's model is not");
  return model;
}

const GptConfig* config_of(const Model& model) {
  if (typeid(model) == typeid(Gpt)) return &dynamic_cast<const Gpt&>(model).config();
  if (typeid(model) == typeid(Speedrun)) return &dynamic_cast<const Speedrun&>(model).config();
  return nullptr;
}

SavedModel as_gpt(const SavedLanguageModel& saved, std::string_view otherwise) {
  const LanguageModel& model = *saved.model;
  require(typeid(model) == typeid(Gpt), otherwise);
  return {dynamic_cast<const Gpt&>(model), saved.tokenizer, saved.companions};
}

Path folder_of_model(const Path& path) {
  return path.filename() == kModelFile && std::filesystem::is_regular_file(path) ? path.parent_path() / "."
                                                                                 : path;
}

std::string checksum_of_model(const Path& path) {
  constexpr uint64_t kPlaces = 256, kBytesAtAPlace = 4096;
  std::error_code ignored;
  uint32_t crc = 0;
  for (const Path& name :
       std::filesystem::is_directory(path, ignored) ? weight_and_config_files(path) : std::vector{path}) {
    if (name != path && name.extension() != ".safetensors") continue;
    const File file = open_for_reading(name);
    const uint64_t size = size_of_file(file, name);
    for (uint64_t at = 0; at < size; at += std::max(kBytesAtAPlace, size / kPlaces)) {
      const std::string bytes = bytes_at(file.get(), at, kBytesAtAPlace);
      crc = crc32c(bytes.data(), bytes.size(), crc);
    }
  }
  return join(std::hex, crc);
}

}  // namespace ft::detail
