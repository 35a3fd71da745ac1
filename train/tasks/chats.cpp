// A run on chats: its examples, and the defaults that follow from them.
#include <bit>
#include <set>

#include "flashtape/train/tasks/chat_examples.h"
#include "flashtape/train/tasks/draft.h"

namespace ft::detail {
namespace {

// Rows grow past kLongRow only for more than a hundredth of the examples, since every step pays for their
// length.
constexpr int kShortestRow = 256, kLongRow = 8192;
constexpr int kMostHeldOutExamples = 1000;

// Every tenth, since a file is often sorted by subject. A file's only example is spared if others can be
// taken.
std::vector<TokenExample> take_held_out(ChatExamples& chats, DataRules rules) {
  std::vector<TokenExample>& examples = chats.examples;
  require(examples.size() >= 2,
          "one example is too few, since some are held out; add more, or pass --val-data");
  const size_t every =
      std::min(examples.size(), std::max<size_t>(10, examples.size() / kMostHeldOutExamples));
  std::set<size_t> taken, alone;
  for (size_t i = every - 1; i < examples.size(); i += every) {
    const auto shares_file = [&](size_t other) {
      return other < examples.size() && chats.share_file(other, i);
    };
    (rules <= DataRules::tail_held_out || shares_file(i - 1) || shares_file(i + 1) ? taken : alone).insert(i);
  }
  if (taken.empty()) taken = alone;
  std::vector<TokenExample> kept, held_out;
  for (size_t i = 0; i < examples.size(); ++i)
    (taken.contains(i) ? held_out : kept).push_back(std::move(examples[i]));
  examples = std::move(kept);
  return held_out;
}

// The context for those of these lengths that are at most `limit`.
int context_that_fits(std::vector<int64_t> lengths, int limit) {
  std::erase_if(lengths, [&](int64_t length) { return length > limit; });
  if (lengths.empty()) return limit;
  std::ranges::sort(lengths);
  const int64_t nearly_all = lengths[lengths.size() - 1 - lengths.size() / 100];
  const int64_t needed = std::clamp<int64_t>(lengths.back(), 1, std::max<int64_t>(kLongRow, nearly_all));
  return static_cast<int>(
      std::min<uint64_t>(limit, std::max<uint64_t>(kShortestRow, std::bit_ceil<uint64_t>(needed))));
}

// A published model's context is as its makers set it. That of a preset is only the length that it was
// trained on, and with RoPE it can grow.
int choose_context(const SavedLanguageModel& start, const std::vector<const ChatExamples*>& all,
                   const Note& note) {
  std::vector<int64_t> lengths;
  for (const ChatExamples* chats : all) {
    for (const TokenExample& example : chats->examples) lengths.push_back(example.length());
  }
  const int own = start.model->context();
  const std::string recipe = start.companions.recipe();
  const bool may_grow = !recipe.empty() && parse_json(recipe).contains("preset") && !start.adapter &&
                        !has_learned_positions(*start.model);
  const int context =
      context_that_fits(lengths, may_grow && std::ranges::max(lengths) > own ? std::max(own, kLongRow) : own);
  if (context > own)
    note(join("The model's context grows from ", own, " to ", context, " tokens, to fit the examples"));
  return context;
}

// A step has at most 8,192 tokens.
void choose_batch(Settings& settings, const PackedExamples& examples, Device device) {
  const auto rows_within = [&](int64_t tokens) {
    return static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(1, tokens / examples.context())));
  };
  const int rows =
      rows_within(std::min<int64_t>(8192, examples.rows() * examples.context() / kFewestStepsOfAnEpoch));
  const int batch = std::min(rows, rows_within(device == Device::cuda ? 8192 : 1024));
  settings.batch = batch;
  settings.accumulate = rows / batch;
}

}  // namespace

void train_on_chats(Draft& draft, const DataFiles& files) {
  Settings& settings = draft.settings;
  SavedLanguageModel& start = draft.start;
  const Note& note = draft.note;
  const bool is_new_run = draft.checkpoint() == nullptr;
  if (!settings.chat_format)
    settings.chat_format =
        start.companions.chat_template() ? "own" : default_chat_format(files.training, settings);
  // A checkpoint has the template of a file, which may be gone by now.
  const ChatFormat format = format_for_data(
      is_new_run || !names_template_file(*settings.chat_format) ? settings : Settings{.chat_format = "own"},
      start);
  // The tokenizer gets the format's tokens now, and the model gets their rows when it is loaded.
  if (is_new_run) draft.format_tokens = give_chat_format(start, format, note);
  if (!start.tokenizer) fail("the model has no tokenizer");
  const Tokenizer& tokenizer = *start.tokenizer;
  if (std::exchange(settings.pack, std::nullopt) == true)
    note("--pack has no effect on chats, which are always packed");
  if (std::exchange(settings.shuffle, std::nullopt) == false) note("--no-shuffle has no effect on chats");

  ChatExamples training(files.training, settings, format, tokenizer, note);
  std::optional<ChatExamples> held_out;
  if (files.held_out) held_out.emplace(*files.held_out, settings, format, tokenizer, note);
  std::vector<const ChatExamples*> all{&training};
  if (held_out) all.push_back(&*held_out);
  const int context =
      settings.context ? context_for(*start.model, *settings.context) : choose_context(start, all, note);
  const int limit = has_learned_positions(*start.model) ? start.model->context() : INT32_MAX;
  training.keep_those_that_fit(context, settings.context.has_value(), limit, note);
  if (held_out) held_out->keep_those_that_fit(context, settings.context.has_value(), limit, note);
  if (is_new_run) note(preview_of(training.examples[0], format, tokenizer));
  const PackedExamples to_evaluate(
      held_out ? std::move(held_out->examples) : take_held_out(training, settings.text().rules), context);
  const PackedExamples to_train(std::move(training.examples), context);
  settings.context = context;
  if (!settings.batch && !settings.accumulate) choose_batch(settings, to_train, draft.compute.device);
  draft.task.training = to_train;
  draft.task.held_out = to_evaluate;
}

}  // namespace ft::detail
