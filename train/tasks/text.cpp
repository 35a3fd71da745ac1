// Training on text: the tokenizer, the held-out part, and the defaults that follow from the text's size.
#include <bit>
#include <cmath>

#include "flashtape/models/formats/hub.h"
#include "flashtape/train/data/held_out.h"
#include "flashtape/train/tasks/draft.h"
#include "flashtape/train/tasks/settings_table.h"

namespace ft::detail {
namespace {

constexpr int64_t kMostHeldOut = 1 << 20;  // so that the last evaluation of a large corpus ends
// Fine-tuning starts from the first context, and halves it down to the second for a short text.
constexpr int kFineTuningContext = 256, kShortestContext = 16;

void require_enough_held_out(int64_t all, int64_t held_out, int context) {
  const int64_t for_one_file = int64_t{10} * context + 1;
  require(held_out > context, "too little text: it has ", all, " tokens, and a context of ", context,
          " needs ", all < for_one_file ? for_one_file : all + 10 * (context + 1 - held_out),
          " so that the held-out tenth has ", context + 1, "; add text, pass --val-data, or lower --context");
}

// A larger vocabulary shortens the text, but each of its tokens is then seen less often, and the head costs
// more.
int vocab_that_suits(int64_t text_bytes) {
  const auto size = static_cast<uint32_t>(std::min(2 * std::sqrt(static_cast<double>(text_bytes)), 16384.0));
  return std::max(512, static_cast<int>(std::bit_floor(size)));
}

// Learns or loads the tokenizer that the settings name. `vocab` is for a BPE.
Tokenizer named_tokenizer(const Draft& draft, const std::optional<DataFiles>& files,
                          std::optional<int> vocab) {
  const std::string name = draft.settings.tokenizer.value_or("");
  std::vector<const Corpus*> texts;
  if (files) texts.push_back(&files->training);
  // A vocabulary of characters must cover the held-out text; merges must not be learned from it.
  if (files && files->held_out && name == "char") texts.push_back(&*files->held_out);
  const auto size = [&](int64_t bytes) {
    return vocab.value_or(draft.preset().is_scaled() ? vocab_that_suits(bytes) : 4096);
  };
  return make_tokenizer(name, size, draft.settings.pack == true, texts);
}

void choose_for_new_model(Draft& draft, const std::optional<DataFiles>& files) {
  Settings& settings = draft.settings;
  std::optional<Tokenizer>& tokenizer = draft.start.tokenizer;
  if (!settings.tokenizer && !tokenizer && files) {
    const Path beside = tokenizer_path_of(files->training.files()[0]);
    if (!files->training.is_tokens()) settings.tokenizer = draft.preset().is_scaled() ? "bpe" : "char";
    if (files->training.is_tokens() && present(beside)) settings.tokenizer = beside;
  }
  if (settings.tokenizer) {
    const int size = tokenizer.emplace(named_tokenizer(draft, files, settings.vocab)).size();
    if (settings.tokenizer == "bpe" &&
        size < settings.vocab.value_or(draft.preset().is_scaled() ? 0 : 4096)) {
      draft.note(join("The text has pairs for only ", size, " tokens"));
      settings.vocab.reset();
    }
  }
  draft.new_vocab =
      draft.config().vocab;  // This also refuses sizes that no model has, before the text is encoded.
  require(!draft.own.training.defined() || tokenizer || settings.vocab || settings.preset,
          "the model needs a vocabulary for the task's data; set Task::tokenizer, or pass --vocab");
  if (tokenizer && !settings.vocab) draft.new_vocab = tokenizer->size();
}

void choose_for_trained_model(Draft& draft, const std::optional<DataFiles>& files) {
  Settings& settings = draft.settings;
  const int vocab = draft.start.model->vocab();
  if (settings.tokenizer && draft.checkpoint() == nullptr) {
    if (draft.start.tokenizer && (settings.tokenizer == "char" || settings.tokenizer == "bpe")) {
      draft.note("The model keeps its own tokenizer");  // A new one would give the ids other meanings.
    } else {
      draft.note(replace_tokenizer(draft.start,
                                   find_model(settings.init.value_or(""), {}, /*with_weights=*/false),
                                   named_tokenizer(draft, files, vocab)));
    }
  }
  if (settings.tokenizer == "bpe" && settings.vocab > vocab) {
    draft.note(join("The model's vocabulary stays at ", vocab));  // a BPE may have fallen short
    settings.vocab.reset();
  }
  require_same_shape(draft);
}

int vocab_of(const Draft& draft) { return draft.start.model ? draft.start.model->vocab() : draft.new_vocab; }

Dataset tokens_of(const Draft& draft, const Corpus& corpus) {
  int64_t dropped = 0;
  Dataset tokens = corpus.dataset(draft.start.tokenizer, vocab_of(draft), &dropped);
  draft.note(describe_dropped(dropped));
  return tokens;
}

int default_context(const Draft& draft) {
  if (draft.own.recipe.context > 0) return draft.own.recipe.context;
  if (!draft.start.model) return draft.config().context;
  require(draft.start.model->context() > 0,
          "the task's recipe has no context; set one there, or pass --context");
  const bool fine_tunes = draft.settings.init && !draft.preset().is_scaled();
  return std::min(draft.start.model->context(), fine_tunes ? kFineTuningContext : INT32_MAX);
}

// A scaled preset's recipe depends on the depth, which for a trained model is that of its layers.
void take_depth_of_start(Draft& draft) {
  if (draft.start.model && draft.preset().is_scaled() && !draft.settings.depth)
    draft.settings.depth = std::min(draft.config().layers, Preset::kLargestDepth);
}

// A trained model may be given very little text.
void shrink_step_to_fit(Draft& draft, int64_t training_tokens, int64_t held_out_tokens) {
  Settings& settings = draft.settings;
  int context = settings.context.value_or(0);
  while (!draft.asked.context && context / 2 >= kShortestContext &&
         context >= std::min(training_tokens, held_out_tokens))
    context /= 2;
  settings.context = context;
  if (draft.asked.batch || draft.asked.accumulate) return;
  const TrainOptions recipe = draft.recipe();
  const int64_t most_rows = std::max<int64_t>(1, training_tokens / context / kFewestStepsOfAnEpoch);
  const int64_t batch = std::min<int64_t>(recipe.batch, most_rows);
  settings.batch = static_cast<int>(batch);
  settings.accumulate = static_cast<int>(std::min<int64_t>(recipe.accumulate, most_rows / batch));
}

}  // namespace

void choose_tokenizer(Draft& draft, const std::optional<DataFiles>& files) {
  require(!draft.own.model || draft.start.tokenizer || !files || files->training.is_tokens(),
          "the task has no tokenizer to read --data with; set Task::tokenizer");
  draft.start.model ? choose_for_trained_model(draft, files) : choose_for_new_model(draft, files);
  const std::optional<Tokenizer>& tokenizer = draft.start.tokenizer;
  if (tokenizer)
    require(tokenizer->fits(vocab_of(draft)), "the tokenizer has ", tokenizer->size(),
            " tokens, but the model only ", vocab_of(draft));
}

void train_on_text(Draft& draft, const DataFiles& files) {
  Settings& settings = draft.settings;
  const std::optional<Tokenizer>& tokenizer = draft.start.tokenizer;
  const Dataset all = tokens_of(draft, files.training);
  const bool is_scaled = draft.preset().is_scaled();
  if (!draft.start.model && is_scaled) fit_preset_to_text(draft, all.size());
  take_depth_of_start(draft);
  if (draft.checkpoint() == nullptr && (is_scaled || settings.epochs))
    settings.shuffle = settings.shuffle.value_or(true);
  settings.context = settings.context.value_or(default_context(draft));

  const bool splits_each_file = settings.text().rules > DataRules::tail_held_out;
  const auto [training, held_out] =
      files.held_out
          ? std::pair(all, tokens_of(draft, *files.held_out))
          : hold_out(all,
                     splits_each_file ? file_ends(files.training, all, tokenizer) : std::vector{all.size()},
                     std::max<int64_t>(kMostHeldOut, *settings.context + 1));
  if (settings.init) shrink_step_to_fit(draft, training.size(), held_out.size());
  const int context = settings.context.value_or(0);
  if (!files.held_out) require_enough_held_out(all.size(), held_out.size(), context);
  require(std::min(training.size(), held_out.size()) > context, "too little text: a context of ", context,
          " needs at least ", context + 1, " tokens to train on and as many held out, but there are ",
          training.size(), " and ", held_out.size());
  draft.task.training = packed_as_asked(settings.shuffle == true ? BatchSource::shuffled(training) : training,
                                        settings, tokenizer);
  draft.task.held_out = packed_as_asked(held_out, settings, tokenizer);
}

void train_without_files(Draft& draft) {
  Settings& settings = draft.settings;
  take_depth_of_start(draft);
  settings.context = settings.context.value_or(default_context(draft));
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.policy.topic != Policy::data) return;
    (settings.*field).reset();
    if (draft.given.*field) draft.note(join("The setting ", setting.name, " has no effect without --data"));
  });
  if (!draft.own.training.defined())
    draft.task.training = draft.task.held_out = Dataset::random(vocab_of(draft), settings.seed.value_or(0));
}

}  // namespace ft::detail
