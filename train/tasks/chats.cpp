// A run on chats: its examples, and the defaults that follow from them.
#include <bit>
#include <numeric>
#include <set>

#include "flashtape/core/files/files.h"
#include "flashtape/train/tasks/draft.h"

namespace ft::detail {
namespace {

// Rows grow past kLongRow only for more than a hundredth of the examples, since every step pays for their
// length.
constexpr int kShortestRow = 256, kLongRow = 8192;
constexpr int kMostHeldOutExamples = 1000;

// Every tenth, since a file is often sorted by subject. A file's only example is spared if others can be
// taken.
std::set<size_t> choose_held_out(const ChatExamples& chats, DataRules rules) {
  const std::vector<TokenExample>& examples = chats.examples;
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
  return taken.empty() ? alone : taken;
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
    for (size_t i = 0; i < chats->examples.size(); ++i) lengths.push_back(chats->length_of(i));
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

// The examples that fit the context, which this chooses.
struct FittedChats {
  // Divides the items that take(chats) has for them into those to train on and those to hold out.
  template <class Take>
  auto divided(DataRules rules, const Take& take) {
    const std::set<size_t> taken = held_out ? std::set<size_t>() : choose_held_out(training, rules);
    auto all = take(training);
    std::array<decltype(all), 2> parts{};
    if (held_out) parts[1] = take(*held_out);
    for (size_t i = 0; i < all.size(); ++i) parts.at(taken.count(i)).push_back(std::move(all[i]));
    return parts;
  }

  ChatFormat format;
  ChatExamples training;
  std::optional<ChatExamples> held_out;
};

FittedChats read_chats_that_fit(Draft& draft, const DataFiles& files) {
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
  const Tokenizer& tokenizer = tokenizer_for_chats(start);
  if (std::exchange(settings.pack, std::nullopt) == true)
    note("--pack has no effect on chats, which are always packed");
  if (std::exchange(settings.shuffle, std::nullopt) == false) note("--no-shuffle has no effect on chats");

  ChatExamples training(files.training, settings, format, tokenizer, note, draft.kind);
  std::optional<ChatExamples> held_out;
  if (files.held_out) held_out.emplace(*files.held_out, settings, format, tokenizer, note, draft.kind);
  std::vector<const ChatExamples*> all{&training};
  if (held_out) all.push_back(&*held_out);
  const int context =
      settings.context ? context_for(*start.model, *settings.context) : choose_context(start, all, note);
  const int limit = has_learned_positions(*start.model) ? start.model->context() : INT32_MAX;
  training.keep_those_that_fit(context, settings.context.has_value(), limit, note);
  if (held_out) held_out->keep_those_that_fit(context, settings.context.has_value(), limit, note);
  if (is_new_run && draft.kind != RowKind::prompts) note(preview_of(training.examples[0], format, tokenizer));
  // Replies that are sampled need room too, as far as the model has it.
  const int64_t with_reply =
      std::min<int64_t>(start.model->context(), training.longest() + settings.tokens.value_or(0));
  settings.context =
      settings.context.value_or(std::max(context, settings.tokens ? static_cast<int>(with_reply) : 0));
  return {format, std::move(training), std::move(held_out)};
}

// Each row has a checksum beside its number, so that the source's fingerprint covers the data.
BatchSource source_of_numbers(const std::vector<ChatRow>& rows, int32_t first,
                              const BatchSource::Facts& facts) {
  std::vector<int32_t> numbers(rows.size()), checksums;
  std::iota(numbers.begin(), numbers.end(), first);
  for (const ChatRow& row : rows) {
    uint32_t crc = crc32c(row.json.data(), row.json.size());
    for (const auto* ids : {&row.example.ids, &row.rejected.ids})
      crc = crc32c(ids->data(), ids->size() * sizeof(int32_t), crc);
    checksums.push_back(static_cast<int32_t>(crc));
  }
  return BatchSource::of_examples(
      {{"numbers", Tensor::from(numbers)}, {"checksums", Tensor::from(checksums)}}, facts);
}

// A step has 32 rows on the GPU and 8 on the CPU. A batch has as many of them as keep it near the size of one
// of chats.
void choose_rows_of_a_step(Settings& settings, const std::vector<int64_t>& lengths, Device device) {
  const int64_t count = std::ssize(lengths), tokens = device == Device::cuda ? 8192 : 1024;
  const int64_t length =
      std::max(std::reduce(lengths.begin(), lengths.end()) / count, std::ranges::max(lengths) / 2);
  const auto rows = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(
      count / kFewestStepsOfAnEpoch, std::min<int64_t>(4, count), device == Device::cuda ? 32 : 8)));
  const int batch = std::min(rows, static_cast<int>(std::bit_ceil<uint64_t>(tokens / length)));
  settings.batch = batch;
  settings.accumulate = rows / batch;
}

}  // namespace

void train_on_chats(Draft& draft, const DataFiles& files) {
  Settings& settings = draft.settings;
  auto [training, held_out] =
      read_chats_that_fit(draft, files).divided(settings.text().rules, [](ChatExamples& chats) {
        return std::move(chats.examples);
      });
  const PackedExamples to_train(std::move(training), settings.context.value_or(0));
  if (!settings.batch && !settings.accumulate) choose_batch(settings, to_train, draft.compute.device);
  draft.task.training = to_train;
  draft.task.held_out = PackedExamples(std::move(held_out), to_train.context());
}

NumberedRows train_on_rows(Draft& draft, const DataFiles& files, const char* unit, const TokensOfRow& in_data,
                           const TokensOfRow& in_pass) {
  Settings& settings = draft.settings;
  require(settings.tensor.value_or(1) == 1 && settings.ring.value_or(1) == 1, "training on ", unit,
          " takes neither --tensor nor --ring");
  require(!draft.own.objective.has_loss(), "this program has a loss of its own, so it cannot train on ",
          unit);
  FittedChats chats = read_chats_that_fit(draft, files);
  auto [rows, held_out] =
      chats.divided(settings.text().rules, [](ChatExamples& examples) { return examples.take_rows(); });
  std::vector<int64_t> lengths(rows.size());
  std::ranges::transform(rows, lengths.begin(), in_pass);
  if (!settings.batch && !settings.accumulate) choose_rows_of_a_step(settings, lengths, draft.compute.device);
  settings.weight_decay = settings.weight_decay.value_or(0);
  if (!settings.steps && !settings.minutes) settings.epochs = settings.epochs.value_or(1);

  const int64_t tokens = std::transform_reduce(rows.begin(), rows.end(), int64_t{0}, std::plus(), in_data);
  const double share_of_context =
      static_cast<double>(tokens) / static_cast<double>(rows.size()) / settings.context.value_or(1);
  const BatchSource::Facts facts{
      .unit = unit, .details = join(tokens, " tokens"), .padding = 1 - share_of_context};
  draft.task.training = source_of_numbers(rows, 0, facts);
  draft.task.held_out = source_of_numbers(held_out, static_cast<int32_t>(rows.size()), facts);
  std::vector<int32_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t number) { return lengths[number]; });
  std::ranges::move(held_out, std::back_inserter(rows));
  return {std::make_shared<std::vector<ChatRow>>(std::move(rows)),
          std::make_shared<std::vector<int32_t>>(std::move(order)), chats.format};
}

std::vector<const ChatRow*> NumberedRows::named_by(const NamedTensors& batch) const {
  const std::vector<int32_t> numbers =
      dry_run() ? std::vector<int32_t>() : batch["numbers"].to_vector<int32_t>();
  std::vector<const ChatRow*> rows(batch.rows());
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i] = &all->at(dry_run() ? (*longest_first)[i % longest_first->size()] : numbers[i]);
  return rows;
}

}  // namespace ft::detail
