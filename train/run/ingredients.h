// From settings to what a Trainer takes.
#pragma once

#include "flashtape/train/data/corpus.h"
#include "flashtape/train/run/run.h"

namespace ft::detail {

using Note = std::function<void(const std::string&)>;

struct Ingredients {
  SavedModel saved;
  Dataset training, held_out;
  TrainOptions options;
  std::vector<std::filesystem::path> data_files;
};

// A run goes on reading its data by the rules that it started with. Those of the first release skipped a
// folder's compressed files, left held-out files in the training data, and knew JSON Lines by its name alone.
enum class DataRules : uint8_t { first_release = 1, current = 2 };

// The model is `resumed` if there is one, else that of `init`, else a new one. Resolves the settings.
Ingredients prepare(Settings& settings, const LoadOptions& load, std::optional<SavedModel> resumed,
                    DataRules rules, const Note& note);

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

// For people, or "" if there is nothing to say.
std::string describe_device_choice(const Settings& settings);
std::string describe_other_tokenizer(const std::filesystem::path& model, const Tokenizer& given);
std::string describe_dropped(int64_t bytes);

}  // namespace ft::detail
