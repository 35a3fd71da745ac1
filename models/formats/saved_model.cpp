#include "flashtape/models/formats/saved_model.h"

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/adapter_file.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/formats/peft.h"

namespace ft {

using namespace detail;

OpenedModel detail::open_model(const Path& path, const LoadOptions& options, Weights weights) {
  const Path folder = folder_of_model(path);
  const std::string failure = "cannot load " + (folder / kModelFile).string();
  Transaction::finish(folder / kModelFile);
  if (const std::optional<ModelFile> file = ModelFile::in(folder))
    return explaining(failure, [&] { return open_model(*file, options, weights); });
  if (options.make && present(path)) {
    return [path, make = options.make](LoadOptions wanted) {
      wanted.make = make;
      SavedLanguageModel saved{make_own_model(wanted, wanted.context)};
      saved.model->parameters().load(path);
      return saved;
    };
  }
  if (!holds_model(folder) && present(folder / kPeftConfig)) return open_peft(folder, options, weights);
  if (present(folder / "config.json") && (holds_model(folder) || weights == Weights::optional))
    return open_hugging_face(folder, options, weights);
  if (!present(folder / kModelFile)) refuse_as_model(folder);
  fail(failure, ": it was not saved by Flashtape, and has no config.json beside it");
}

SavedLanguageModel load_language_model(const Path& path, const LoadOptions& options) {
  return open_model(path, options, Weights::needed)(options);
}

SavedModel load_model(const Path& folder, const LoadOptions& options) {
  return as_gpt(load_language_model(folder, options),
                folder.string() + " holds a model that is no Gpt; use load_language_model");
}

GptConfig load_config(const Path& path, const LoadOptions& options) {
  LoadOptions of_config = options;
  of_config.with_tokenizer = false;
  const SavedLanguageModel outline = outline_of(open_model(path, of_config, Weights::optional), of_config);
  return as_gpt(outline, path.string() + " holds a model that is no Gpt").model.config();
}

Tokenizer load_tokenizer(const Path& path) {
  Transaction::finish(path / kModelFile);
  if (!present(path / kModelFile) || has_tokenizer_files(path)) return Tokenizer::load(path);
  const SafetensorsFile file(path / kModelFile);
  require(file.metadata().contains(kTokenizerKey), "the model in ", path.string(), " has no tokenizer");
  return explaining("cannot load " + (path / kModelFile).string(),
                    [&] { return Tokenizer::from_json(file.metadata().at(kTokenizerKey)); });
}

CompanionFiles detail::companions_of(const Path& folder) {
  const std::optional<ModelFile> file = ModelFile::in(folder);
  return file ? companions_in(file->metadata) : CompanionFiles::load(folder);
}

bool holds_model(const Path& folder) { return present(folder / kModelFile) || present(folder / kShardIndex); }

void detail::require_no_other_model(const Path& folder, bool has_checkpoint) {
  require(!holds_model(folder) || !present(folder / "config.json"), folder.string(),
          " is a Hugging Face folder, whose weights a run would destroy; choose another --out");
  require(!present(folder / kPeftConfig), folder.string(),
          " holds a PEFT adapter, which PEFT would go on loading instead of the run's; choose another --out");
  require(has_checkpoint || !present(folder / kBaseFolder), folder.string(), " has a folder ", kBaseFolder,
          ", which a run would replace; choose another --out");
}

void save_language_model(const Path& folder, const SavedLanguageModel& saved) {
  require(saved.model != nullptr, "there is no model to save");
  require_fit(*saved.model, saved.tokenizer);
  const Safetensors contents = contents_of(*saved.model, saved);  // Ranks that split the model all take part.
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

void save_model(const Path& folder, const SavedModel& saved) {
  saved.model.require_as_configured("save", /*may_be_split=*/true);
  save_language_model(folder, {std::make_shared<Gpt>(saved.model), saved.tokenizer, saved.companions});
}

}  // namespace ft
