// The inside of resolve(): a draft, and the steps that complete it. Each step fills in settings that are
// unset.
#pragma once

#include "flashtape/models/formats/model_chat_format.h"
#include "flashtape/train/tasks/chat_examples.h"
#include "flashtape/train/tasks/preset.h"
#include "flashtape/train/tasks/resolve.h"
#include "flashtape/train/tasks/stored_run.h"

namespace ft::detail {

constexpr int kFewestStepsOfAnEpoch = 25;  // Fine-tuning on little data takes smaller batches, to have these.
constexpr const char* kMergeFirst = "Merge it with `export --format hf`, and start from that folder";

// The steps change `task` and `settings`, which it has from Resolved.
struct Draft : Resolved {
  // These follow from the settings as they are so far, so a step sets a setting to change them.
  Preset preset() const;
  Preset::Groups groups() const;
  GptConfig config() const;  // of the built-in model
  TrainOptions recipe() const;
  bool uses_own_recipe() const;

  const ModelFile* checkpoint() const {
    return options.resumed != nullptr && options.resumed->checkpoint ? &*options.resumed->checkpoint
                                                                     : nullptr;
  }

  // These never change. A default that holds for a whole run yields to `asked`, and one that a resume chooses
  // anew yields only to `given`.
  const Task& own;        // the caller's task
  const Settings& given;  // the caller's settings
  const Settings asked;   // those, over the stored ones of a run that is resumed
  const ResolveOptions& options;
  const Note note;

  bool has_chats = false;
  RowKind kind = RowKind::chats;  // of those, which decides the way to train

  // The model. `start` is its outline, with the tokenizer and the companion files that it will be saved with.
  // The task's `model` calls `open`, gives rows to the format's tokens, and attaches the new adapter.
  OpenedModel open{};
  SavedLanguageModel start{};
  int new_vocab = 0;  // of a model that is not made yet; 0 is the preset's
  FormatTokens format_tokens{};
  std::optional<AttachedAdapter> new_adapter{};
};

struct DataFiles {
  Corpus training;
  std::optional<Corpus> held_out{};
};

// start.cpp. Throws unless the checkpoint is of a task like this one.
void require_same_task(const Task& task, const ModelFile& checkpoint);
// Opens the model of the checkpoint, of --init or of the task. A preset's waits for its
// vocabulary.
void open_start(Draft& draft);
// Opens the model of --init once more, also for a run that is resumed. The result loads it frozen, with any
// adapter merged, and with the rows that the run gave it for the format's tokens.
std::function<std::shared_ptr<LanguageModel>(const ModelSetup&)> open_init_again(const Draft& draft,
                                                                                 const ChatFormat& format);
// Throws if the settings give other sizes than the model to start from has.
void require_same_shape(const Draft& draft);
// Adds the adapter that the settings ask for, or checks them against the one that the model has.
void choose_adapter(Draft& draft);
// Gives the task its `model`, and says what a run stores of that.
void finish_model(Draft& draft);
// The same for a model of the user's that needs none of the steps above.
void finish_own_model(Draft& draft);

// text.cpp and chats.cpp
void choose_tokenizer(Draft& draft, const std::optional<DataFiles>& files);
void train_on_text(Draft& draft, const DataFiles& files);
void train_without_files(Draft& draft);
void train_on_chats(Draft& draft, const DataFiles& files);

// Pairs or prompts, whose batches have only their numbers.
struct NumberedRows {
  // In a dry run, these are the longest rows.
  std::vector<const ChatRow*> named_by(const NamedTensors& batch) const;
  int64_t number_of(const ChatRow* row) const { return row - all->data(); }

  std::shared_ptr<const std::vector<ChatRow>> all;
  std::shared_ptr<const std::vector<int32_t>> longest_first;
  ChatFormat format;
};
using TokensOfRow = std::function<int64_t(const ChatRow&)>;
// Gives the task these rows, which it calls `unit`. `in_data` counts a row's own tokens, and `in_pass` the
// most that it brings to a pass.
NumberedRows train_on_rows(Draft& draft, const DataFiles& files, const char* unit, const TokensOfRow& in_data,
                           const TokensOfRow& in_pass);

// dpo.cpp and grpo.cpp
void train_on_pairs(Draft& draft, const DataFiles& files);
void train_on_rewards(Draft& draft, const DataFiles& files);

// length.cpp. For a new model of a scaled preset, chooses the depth by the time, and the dropout and the
// weight decay by the passes over a text of this many tokens.
void fit_preset_to_text(Draft& draft, int64_t tokens);
// Turns epochs into steps, and suits the recipe to the run's length.
void choose_length(Draft& draft);

}  // namespace ft::detail
