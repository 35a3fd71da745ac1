// A run on chats: its examples, and the defaults that follow from them.
#include <bit>

#include "flashtape/core/kernel.h"
#include "flashtape/train/run/chats.h"

namespace ft::detail {
namespace {

constexpr int kShortestRow = 256, kLongestRow = 2048;
constexpr int kMostHeldOutExamples = 1000;

// Every tenth, since a file is often sorted by subject.
std::vector<TokenExample> take_held_out(std::vector<TokenExample>& examples) {
  require(examples.size() >= 2,
          "one example is too few, since some are held out; add more, or pass --val-data");
  const size_t every =
      std::min(examples.size(), std::max<size_t>(10, examples.size() / kMostHeldOutExamples));
  std::vector<TokenExample> kept, held_out;
  for (size_t i = 0; i < examples.size(); ++i)
    (i % every == every - 1 ? held_out : kept).push_back(std::move(examples[i]));
  examples = std::move(kept);
  return held_out;
}

// A step has at most 8,192 tokens, and fewer if an epoch would then have under 25 steps.
void choose_batch(TrainOptions& options, int64_t rows_of_an_epoch, Device device) {
  const auto rows_within = [&](int64_t tokens) {
    return static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(1, tokens / options.context)));
  };
  const int rows = rows_within(std::min<int64_t>(8192, rows_of_an_epoch * options.context / 25));
  options.batch = std::min(rows, rows_within(device == Device::cuda ? 8192 : 1024));
  options.accumulate = rows / options.batch;
}

// Its text, with the scored parts in brackets. The middle of a long part is left out.
std::string shown(const TokenExample& example, const Tokenizer& tokenizer) {
  constexpr int kMostTokensAtEachEnd = 60, kMostParts = 12;
  std::string text;
  const int64_t size = example.length() + 1;
  for (int64_t begin = 0, end = 0, parts = 0; begin < size; begin = end) {
    if (++parts > kMostParts) return text + " [...]";
    while (end < size && example.is_scored[end] == example.is_scored[begin]) ++end;
    const auto decoded = [&](int64_t first, int64_t last) {
      return tokenizer.decode({example.ids.begin() + first, example.ids.begin() + last});
    };
    const std::string part = end - begin <= 3 * kMostTokensAtEachEnd
                                 ? decoded(begin, end)
                                 : decoded(begin, begin + kMostTokensAtEachEnd) + " [...] " +
                                       decoded(end - kMostTokensAtEachEnd, end);
    text += example.is_scored[begin] ? "\u27E6" + part + "\u27E7" : part;
  }
  return text;
}

}  // namespace

Prepared prepare_chats(Settings& settings, SavedLanguageModel start, bool resuming, const Corpus& data,
                       const Corpus* val_data, const Note& note) {
  require(start.is_gpt(),
          "a speedrun model cannot train on chats, since it would look back from one into another");
  const ChatFormat format = format_for_data(settings.chat_format, start);
  settings.chat_format = format.name;
  const std::vector<int32_t> new_tokens =
      resuming ? std::vector<int32_t>() : give_chat_format(start, format, note);
  if (!start.tokenizer) fail("the model has no tokenizer");
  const Tokenizer& tokenizer = *start.tokenizer;
  if (std::exchange(settings.pack, std::nullopt) == true)
    note("--pack has no effect on chats, which are always packed");
  if (std::exchange(settings.shuffle, std::nullopt) == false) note("--no-shuffle has no effect on chats");

  ChatExamples training(data, settings, format, tokenizer, note);
  std::optional<ChatExamples> held_out;
  if (val_data != nullptr) held_out.emplace(*val_data, settings, format, tokenizer, note);
  const int64_t longest = std::max(training.longest(), held_out ? held_out->longest() : 0);
  const auto suitable =
      static_cast<int>(std::clamp<uint64_t>(std::bit_ceil<uint64_t>(longest), kShortestRow, kLongestRow));
  const int context =
      context_for(*start.model, settings.context.value_or(std::min(suitable, start.model->context())));
  const int limit =
      start.config().position_kind() == PositionKind::learned ? start.model->context() : INT32_MAX;
  training.keep_those_that_fit(context, limit, note);
  if (held_out) held_out->keep_those_that_fit(context, limit, note);
  if (!resuming)
    note(join("The first example, in the chat format ", format.name,
              ". The loss counts what is between \u27E6 and \u27E7:\n\n",
              shown(training.examples[0], tokenizer), "\n"));
  const PackedExamples to_evaluate(
      held_out ? std::move(held_out->examples) : take_held_out(training.examples), context);
  const PackedExamples to_train(std::move(training.examples), context);

  adapt_as_asked(start, settings, new_tokens);
  TrainOptions options = settings.recipe_for(start.config());
  options.context = context;
  options.token_bytes = tokenizer.byte_counts();
  if (!settings.batch && !settings.accumulate) choose_batch(options, to_train.rows(), start.model->device());
  // Unfused attention launches other kernels for each packing.
  if (start.config().attention == Backend::unfused) options.graph = false;
  record_resolved(settings, start.config(), options, /*has_tokenizer=*/true);
  return {.model = start.model,
          .training = to_train,
          .held_out = to_evaluate,
          .options = options,
          .fingerprint = {to_train.fingerprint(), to_evaluate.fingerprint()},
          .text = Prepared::Text{start, as_gpt(start)}};
}

}  // namespace ft::detail
