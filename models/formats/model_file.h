// Flashtape's own model.safetensors, which saved models and a run's checkpoints share, and the two steps in
// which any model is loaded.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/safetensors.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/models/formats/saved_model.h"

namespace ft::detail {

// The keys of the file's metadata. docs/formats.md describes them.
constexpr const char *kVersionKey = "flashtape.version", *kVersion = "2";
constexpr const char* kConfigKey = "flashtape.config";
constexpr const char* kDescriptionKey = "flashtape.description";  // of a model that a user's program makes
constexpr const char* kTokenizerKey = "flashtape.tokenizer";
constexpr const char* kCompanionPrefix = "flashtape.file.";
constexpr const char* kAdapterKey = "flashtape.adapter";
// Only a run's checkpoint has these two.
constexpr const char *kSettingsKey = "flashtape.settings", *kProgressKey = "flashtape.progress";

// A run's folder has these two files beside its checkpoint, and further models in best/ and previous/.
constexpr const char *kRunLock = ".flashtape-lock", *kRunConfig = "resolved-config.json";
bool has_files_of_a_run(const Path& folder);
// Whether `model_folder` is that folder, its best/ or its previous/.
bool run_holds(const Path& run_folder, const Path& model_folder);
// Throws if a folder that no run has used holds files of a model that a run there would destroy or
// contradict.
void require_no_other_model(const Path& folder, bool has_checkpoint);

using Metadata = std::map<std::string, std::string>;

// Returns the metadata of a file in `folder` as this release would have written it. Nothing else knows how
// the releases differ. Throws if the file is of a later format.
Metadata upgraded(Metadata metadata, const Path& folder);
// Those of a run's settings that its model keeps, for a later run to go on with. They name no file.
Json recipe_among(const Json& settings, bool for_chats);
Json recipe_to_keep(const Json& settings);

struct ModelFile {
  // Its errors do not name the file.
  ModelFile(SafetensorsFile opened, Path own_folder);
  // The folder's model.safetensors, if Flashtape wrote it in its own format.
  static std::optional<ModelFile> in(const Path& folder);

  bool has(const char* key) const { return metadata.contains(key); }
  int size(const char* name) const;  // a language model's "vocab" or "context", or 0 if the file lacks them
  // Throws unless the file's description is the model's.
  void require_description_of(const Model& model) const;

  SafetensorsFile tensors;
  Path folder;
  Metadata metadata;  // upgraded
};
CompanionFiles companions_in(const Metadata& metadata);
CompanionFiles companions_of(const Path& folder);  // of a model of ours, or of a Hugging Face folder

// What the file holds for a model. `saved` has its tokenizer, its companion files and its adapter.
Safetensors contents_of(const Model& model, const SavedLanguageModel& saved);

// A model whose files are open. Each call makes the model anew, and reads its weights unless it is in a dry
// run. Of the options, `with_tokenizer`, `base` and `make` count as they were when it was opened.
using OpenedModel = std::function<SavedLanguageModel(const LoadOptions&)>;
enum class Weights : uint8_t {
  needed,
  optional
};  // A model that is opened without them serves only dry runs.
OpenedModel open_model(const Path& path, const LoadOptions& options, Weights weights);
OpenedModel open_model(const ModelFile& file, const LoadOptions& options, Weights weights);
// The model as a dry run makes it. It has no weights, so only its sizes and its list of layers may be read.
SavedLanguageModel outline_of(const OpenedModel& opened, const LoadOptions& options);

// Throws unless the model has a row for each of the tokenizer's tokens.
void require_fit(const LanguageModel& model, const std::optional<Tokenizer>& tokenizer);
// Returns `saved` with this model, if that fits its tokenizer.
SavedLanguageModel with_model(SavedLanguageModel saved, std::shared_ptr<LanguageModel> model);
// Calls options.make, and throws unless that returns a language model.
std::shared_ptr<LanguageModel> make_own_model(const LoadOptions& options, int context);
// The config of a Gpt or a Speedrun. For any other model, even one that derives from those, it is null.
const GptConfig* config_of(const Model& model);
// Throws `otherwise` if the model is not a Gpt.
SavedModel as_gpt(const SavedLanguageModel& saved, std::string_view otherwise);

// A model may be named by its model.safetensors too.
Path folder_of_model(const Path& path);
// A checksum of samples from all over the weights in a folder or a file.
std::string checksum_of_model(const Path& path);

}  // namespace ft::detail
