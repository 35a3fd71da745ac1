// From settings to what a Trainer takes.
#pragma once

#include "flashtape/train/run/run.h"

namespace ft::detail {

using Note = std::function<void(const std::string&)>;

struct Ingredients {
  SavedModel saved;
  Dataset training, held_out;
  TrainOptions options;
};

// The model is `resumed` if there is one, else that of `init`, else a new one. Resolves the settings.
Ingredients prepare(Settings& settings, const LoadOptions& load, std::optional<SavedModel> resumed,
                    const Note& note);

// "char", "byte" or "bpe", made from `text` where it needs one; or the path of a tokenizer.json. To `pack`,
// the first two get an end-of-text token.
Tokenizer make_tokenizer(const std::string& name, std::optional<int> vocab, bool pack,
                         const std::function<std::string(bool end_of_text)>& text);
bool is_built_in_tokenizer(const std::string& name);

// The token that starts a document, if the settings say to pack.
std::optional<int32_t> document_start(const Settings& settings, const std::optional<Tokenizer>& tokenizer);

// For people, or "" if there is nothing to say.
std::string describe_skipped(const std::vector<std::filesystem::path>& files);
std::string describe_dropped(int64_t bytes);

}  // namespace ft::detail
