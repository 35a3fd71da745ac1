// What the settings say about data and tokenizers, for every command that reads text.
#pragma once

#include "flashtape/models/formats/model_file.h"
#include "flashtape/train/data/corpus.h"
#include "flashtape/train/tasks/settings.h"

namespace ft::detail {

using Note = std::function<void(const std::string&)>;

// Opens the files that `paths` name, with notes on what is skipped and on settings that do not apply to them.
Corpus open_corpus(const std::vector<std::string>& paths, const Settings& settings, const Note& note,
                   const Note& progress = {});
// Keeps held-out files out of the training data, if that has any others.
void leave_out_held_out(Corpus& training, const Corpus& held_out, const Note& note);

// "char", "byte" or "bpe", learned from the texts where it needs that; or the path of a tokenizer.json. To
// `pack`, the first two get an end-of-text token. vocab(the text's bytes) is the size of a BPE.
Tokenizer make_tokenizer(const std::string& name, const std::function<int(int64_t)>& vocab, bool pack,
                         const std::vector<const Corpus*>& texts);
bool is_built_in_tokenizer(const std::string& name);

// With --pack, returns the source as documents, and otherwise as it is.
BatchSource packed_as_asked(const BatchSource& text, const Settings& settings,
                            const std::optional<Tokenizer>& tokenizer);

// Gives a model, which was loaded from this path, another tokenizer. Returns a warning if its own has other
// ids.
std::string replace_tokenizer(SavedLanguageModel& saved, const std::filesystem::path& model,
                              const Tokenizer& given);

// For people, or "" if there is nothing to say.
std::string describe_dropped(int64_t bytes);

}  // namespace ft::detail
