// From settings to what a Trainer takes.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/train/data/corpus.h"
#include "flashtape/train/run/model_file.h"
#include "flashtape/train/run/run.h"
#include "flashtape/train/run/time_budget.h"

namespace ft::detail {

using Note = std::function<void(const std::string&)>;

constexpr int kFineTuningContext = 256;    // on text, by default
constexpr int kFewestStepsOfAnEpoch = 25;  // Fine-tuning on little data takes smaller batches, to have these.

constexpr const char* kMergeFirst = "Merge it with `export --format hf`, and start from that folder";

struct Prepared {
  // What a run on text or on chats has besides.
  struct Text {
    SavedLanguageModel saved;
    std::optional<SavedModel> gpt;  // the same model, if it is one
  };

  Safetensors model_contents() const { return text ? contents_of(text->saved) : contents_of(*model); }

  std::shared_ptr<const Model> model;
  BatchSource training, held_out;
  TrainOptions options;
  Json fingerprint;  // of the data
  std::optional<Text> text{};
  std::vector<std::filesystem::path> data_files{};
  // For a task: of what its recipe has that no setting stores.
  uint32_t recipe_fingerprint = 0;
};

// A run goes on reading its data by the rules that it started with.
enum class DataRules : uint8_t {
  // Also skips a folder's compressed files, leaves held-out files in the training data, and knows JSON Lines
  // by
  // its name alone.
  first_release = 1,
  tail_held_out = 2,  // Holds out the end of the joined files, and takes paths that give no data.
  current = 3,
};

// Both resolve the settings. The model is `resumed`, or the checkpoint's, if there is one; else that of
// `init`; else new. The budget is null unless the run has `minutes`. `before_new_model` may throw, if a model
// of that config should not be made.
Prepared prepare_language_model(
    Settings& settings, const LoadOptions& load, std::optional<SavedLanguageModel> resumed, DataRules rules,
    TimeBudget* budget, const std::function<void(const GptConfig&, const TrainOptions&)>& before_new_model,
    const Note& note);
Prepared prepare_task(const Task& task, Settings& settings, const std::optional<SafetensorsFile>& checkpoint,
                      const Group& tensor_ranks, const Note& note);

// The rest of prepare_language_model, where the data is chats.
Prepared prepare_chats(Settings& settings, SavedLanguageModel start, bool resuming, const Corpus& data,
                       const Corpus* val_data, DataRules rules, const Note& note);
// Sets the settings that are unset from what they came to, but not those that follow from others.
void record_resolved(Settings& settings, const GptConfig& config, const TrainOptions& options,
                     bool has_tokenizer);

// Throws if the settings give other sizes than a loaded model has.
void require_same_shape(const Settings& given, GptConfig config);
// The same for --depth, which sets the layers unless --layers does.
void require_same_depth(const Settings& given, const GptConfig& config);
// The model of `init`, whose recipe fills the settings. With `lora` it is frozen, and keeps any adapter that
// it has.
SavedLanguageModel load_to_train(Settings& settings, LoadOptions options, bool for_chats, const Note& note);
// Attaches the adapter that the settings ask for, or checks them against the one that the model has.
void adapt_as_asked(SavedLanguageModel& start, const Settings& settings,
                    const std::vector<int32_t>& new_tokens = {});

// "char", "byte" or "bpe", made from `text` where it needs one; or the path of a tokenizer.json. To `pack`,
// the first two get an end-of-text token.
Tokenizer make_tokenizer(const std::string& name, std::optional<int> vocab, bool pack,
                         const std::function<std::string(bool end_of_text)>& text);
bool is_built_in_tokenizer(const std::string& name);

// The token that starts a document, if the settings say to pack.
std::optional<int32_t> document_start(const Settings& settings, const std::optional<Tokenizer>& tokenizer);

// Opens the files that `paths` name, with notes on what is skipped and on settings that do not apply to them.
Corpus open_corpus(const std::vector<std::string>& paths, const Settings& settings, const Note& note,
                   DataRules rules = DataRules::current);

// Gives a model, which was loaded from this path, another tokenizer. Returns a warning if its own has other
// ids.
std::string replace_tokenizer(SavedLanguageModel& saved, const std::filesystem::path& model,
                              const Tokenizer& given);

// For people, or "" if there is nothing to say.
std::string describe_device_choice(const Settings& settings);
std::string describe_dropped(int64_t bytes);

}  // namespace ft::detail
