#include "flashtape/train/tasks/chat_examples.h"

#include "flashtape/models/formats/model_chat_format.h"
#include "flashtape/models/tokenizer/model.h"
#include "flashtape/train/data/data_files.h"
#include "flashtape/train/data/data_source.h"
#include "flashtape/train/data/row_meaning.h"

namespace ft::detail {
namespace {

// A folder's other files, such as the README of a published data set, are no chats.
std::vector<Path> chat_files(const Corpus& corpus, const Settings& settings) {
  const bool reads_tables = corpus.options().rules == DataRules::current;
  std::vector<Path> files = corpus.files();
  std::erase_if(files, [&](const Path& file) {
    const auto names_it = [&](const auto& paths) {
      return paths && std::ranges::count(*paths, file.string()) > 0;
    };
    return !(reads_tables ? is_named_as_rows(file) : is_json_lines(file)) && !names_it(settings.data) &&
           !names_it(settings.val_data);
  });
  return files.empty() ? corpus.files() : files;
}

// Calls `look` on the data's first row, if it has one.
void look_at_first_row(const Corpus& corpus, const Settings& settings, DataSource::Otherwise otherwise,
                       const std::function<void(RowMeaning&)>& look) {
  corpus.keep_pipes();
  DataSource source(corpus.input(chat_files(corpus, settings)[0]), corpus.options(), otherwise);
  try {
    const std::optional<Row> row = source.has_rows() ? source.first_row() : std::nullopt;
    if (!row) return;
    RowMeaning meaning(*row, corpus.options(), source.has_only_text());
    look(meaning);
  } catch (const Error&) {  // Reading the data shows what is wrong with the row, and where.
  }
}

// Decodes the ids, and puts brackets around text that looks like an added token without being one.
std::string with_spellings_marked(std::span<const int32_t> ids, const Tokenizer& tokenizer) {
  const auto is_added = [&](int32_t id) {
    return tokenizer.model().kinds[id] >= Tokenizer::Model::Kind::added;
  };
  std::string text;
  for (auto at = ids.begin(); at != ids.end();) {
    const auto added = std::find_if(at, ids.end(), is_added);
    std::string plain = tokenizer.decode({at, added});
    for (const auto& [spelling, id] : tokenizer.model().added_ids)
      plain = replace_all(plain, spelling, std::string("\u2983").append(spelling).append("\u2984"));
    at = std::find_if_not(added, ids.end(), is_added);
    text += plain + tokenizer.decode({added, at});
  }
  return text;
}

bool any_has_field(const Chat& chat, std::string_view start) {
  return std::ranges::any_of(
      chat.messages, [&](const Message& message) { return message.fields.find(start) != std::string::npos; });
}

// What one thread has met.
struct Findings {
  FieldUse fields;
  std::set<std::string> not_rendered;
  bool has_arguments_as_text = false;
};

constexpr const char* kArgumentsAdvice =
    "A tool call's 'arguments' are a string, which many templates quote once more or refuse. Write them as "
    "an object";

void require_format_for(const Chat& chat, const ChatFormat& format) {
  require(format.name() != "plain" || chat.is_pair_of_texts,
          "without a chat format, only a 'prompt' and a 'completion' that are strings can be read. Training "
          "with --chat-format chatml gives a model one");
}

// It has no ids if the chat has no reply to learn from.
TokenExample example_of(const Chat& chat, const ChatFormat& format, const Tokenizer& tokenizer,
                        Findings& findings) {
  if (!chat.has_scored_reply()) return {};
  require_format_for(chat, format);
  const bool has_arguments_as_text = any_has_field(chat, R"("arguments":")") && format.name() == "own";
  findings.has_arguments_as_text = findings.has_arguments_as_text || has_arguments_as_text;
  try {
    TokenExample example = format.example(chat.messages, tokenizer, chat.variables, &findings.not_rendered);
    require(example.length() >= 1, "it has no token to predict");
    return example;
  } catch (const Error& error) {
    require(!has_arguments_as_text, error.what(), ". ", kArgumentsAdvice);
    throw;
  }
}

ChatRow prompt_of(Chat chat, const ChatFormat& format, const Tokenizer& tokenizer) {
  ChatRow row;
  if (chat.messages.back().role == "assistant") {
    row.reference = chat.messages.back().content;
    chat.messages.pop_back();
  }
  require(!chat.messages.empty(), "it has a reply, but no prompt");
  require_format_for(chat, format);
  for (const int32_t id : format.prompt(chat.messages, tokenizer, chat.variables))
    row.example.append(id, false);
  require(!row.example.ids.empty() && !(chat.messages.back().content + chat.messages.back().fields).empty(),
          "its prompt is empty");
  row.example.append(0, true);
  return row;
}

ChatRow row_of_kind(RowKind kind, RowMeaning& meaning, const ChatFormat& format, const Tokenizer& tokenizer,
                    Findings& findings) {
  if (kind == RowKind::chats) return {example_of(meaning.chat(), format, tokenizer, findings)};
  if (kind == RowKind::prompts) return prompt_of(meaning.question(), format, tokenizer);
  const auto [chosen, rejected] = meaning.chosen_and_rejected();
  if (!rejected.has_scored_reply()) return {};
  return {example_of(chosen, format, tokenizer, findings), example_of(rejected, format, tokenizer, findings)};
}

struct Skipped {
  void add(const RowPlace& place) {
    if (count++ == 0) first = place.to_string();
  }
  std::string describe(const char* why) const {
    return count == 0
               ? ""
               : join("Skipped ", count, count == 1 ? " row " : " rows ", why, ". The first is at ", first);
  }

  int64_t count = 0;
  std::string first{};
};

}  // namespace

bool is_chat_data(const Corpus& corpus, const Settings& settings, bool has_trained_model) {
  const std::map<std::string, std::string>& columns = corpus.options().columns;
  const bool names_text = columns.contains("text") && !columns.at("text").empty();
  const bool names_chat = settings.chat_format || columns.contains("messages") ||
                          columns.contains("prompt") || columns.contains("completion");
  require(!names_text || !names_chat, settings.text_field ? "--text-field" : "--columns text=FIELD",
          " reads the data as text, and ", settings.chat_format ? "--chat-format" : "--columns",
          " as chats; give only one of them");
  if (names_text || names_chat || corpus.is_tokens()) return names_chat;
  bool is_chat = false;
  look_at_first_row(
      corpus, settings,
      has_trained_model ? DataSource::Otherwise::json_if_it_starts_so : DataSource::Otherwise::text,
      [&](const RowMeaning& row) {
        is_chat = row.is_chat() && (has_trained_model || !row.has(RowMeaning::text));
      });
  return is_chat;
}

bool has_pairs(const Corpus& corpus, const Settings& settings) {
  bool is_preference = false;
  look_at_first_row(corpus, settings, DataSource::Otherwise::json,
                    [&](const RowMeaning& row) { is_preference = row.is_preference(); });
  return is_preference;
}

std::string default_chat_format(const Corpus& corpus, const Settings& settings) {
  std::string name = "chatml";
  look_at_first_row(corpus, settings, DataSource::Otherwise::json, [&](RowMeaning& row) {
    const Chat chat = row.chat();
    if (chat.is_pair_of_texts && row.continues_its_prompt()) name = "plain";
    if (any_has_field(chat, R"("tool_calls":)") || row.has(RowMeaning::tools)) name = "chatml-tools";
  });
  return name;
}

ChatFormat format_for_data(const Settings& settings, const SavedLanguageModel& saved) {
  ChatFormat format = choose_chat_format(settings.chat_format, saved);
  format.fixes_date = true;
  format.scores_as_version2 = settings.text().rules < DataRules::current;
  return format;
}

ChatExamples::ChatExamples(const Corpus& corpus, const Settings& settings, const ChatFormat& format,
                           const Tokenizer& tokenizer, const Note& note, RowKind kind) {
  const bool has_end_token = !format.end_tokens(tokenizer).empty() || format.name() != "own";
  const TextOptions& options = corpus.options();
  const std::vector<Path> files = chat_files(corpus, settings);
  if (files.size() < corpus.files().size())
    note("Skipped a folder's files that are not named as JSON Lines or as tables");
  std::vector<Findings> findings(thread_count());
  std::map<Path, int64_t> of_each_file;
  Skipped without_reply, excluded;
  for (const Path& file : files) {
    DataSource source(corpus.input(file), options, DataSource::Otherwise::json);
    const auto make = [&](Row row, int thread) {
      std::string json = kind == RowKind::prompts ? to_ordered_text(row) : "";
      RowMeaning meaning(std::move(row), options, source.has_only_text());
      ChatRow read = row_of_kind(kind, meaning, format, tokenizer, findings[thread]);
      require(read.reference || settings.reward != "exact",
              "it has no reply of its own, which the reward 'exact' needs as the reference");
      read.json = std::move(json);
      meaning.add_fields_to(findings[thread].fields);
      return std::pair(std::move(read), meaning.is_excluded());
    };
    int64_t& count = of_each_file[file];
    source.read_rows(make, [&](std::pair<ChatRow, bool> row, const RowPlace& place) {
      if (row.first.example.ids.empty()) return (row.second ? excluded : without_reply).add(place);
      if (count++ == 0) files_.push_back(place);
      examples.push_back(std::move(row.first.example));
      if (kind != RowKind::chats) rest_of_rows_.push_back(std::move(row.first));
      places_.push_back({files_.size() - 1, place.number});
      if (options.on_progress && examples.size() % 8192 == 0)
        options.on_progress(join("reading chats  ", examples.size()));
    });
  }
  Findings& all = findings[0];
  for (Findings& own : std::span(findings).subspan(1)) {
    all.fields.add(own.fields);
    all.not_rendered.merge(own.not_rendered);
    all.has_arguments_as_text = all.has_arguments_as_text || own.has_arguments_as_text;
  }
  all.fields.require_columns(options);
  const std::array skips{without_reply.describe("with no reply to learn from"),
                         excluded.describe("with a false label, which --columns label= would ignore")};
  require(!examples.empty() || (skips[0] + skips[1]).empty(), "no row has a reply to learn from. ",
          skips[skips[0].empty() ? 1 : 0], ". ", all.fields.describe());
  require(!examples.empty(),
          files.size() == 1 ? files[0].string() + " is empty" : "the data files are all empty");
  if (!settings.reward.value_or("").starts_with("command:"))
    note(all.fields.describe());  // That gets all fields.
  for (const std::string& what : all.not_rendered)
    note("The model does not see some of the data's " + what + ", which the chat template leaves out");
  if (!has_end_token && kind != RowKind::prompts)
    note("The chat template ends no reply with a special token, so the model cannot learn to stop");
  if (all.has_arguments_as_text) note(kArgumentsAdvice);
  std::ranges::for_each(skips, note);
  std::vector<int64_t> counts;
  for (const Path& file : corpus.files()) counts.push_back(of_each_file[file]);
  corpus.require_data_from_each_path(counts, "has no chats, and chats cannot be mixed with text");
}

RowPlace ChatExamples::place_of(size_t example) const {
  RowPlace place = files_[places_[example].file];
  place.number = places_[example].number;
  return place;
}

int64_t ChatExamples::length_of(size_t example) const {
  return std::max(examples[example].length(),
                  rest_of_rows_.empty() ? 0 : rest_of_rows_[example].rejected.length());
}

int64_t ChatExamples::longest() const {
  int64_t most = 0;
  for (size_t i = 0; i < examples.size(); ++i) most = std::max(most, length_of(i));
  return most;
}

std::vector<ChatRow> ChatExamples::take_rows() {
  for (size_t i = 0; i < rest_of_rows_.size(); ++i) {
    rest_of_rows_[i].example = std::move(examples[i]);
    rest_of_rows_[i].place = place_of(i);
  }
  return std::move(rest_of_rows_);
}

void ChatExamples::keep_those_that_fit(int context, bool was_chosen, int longest_context, const Note& note) {
  const int64_t most = longest();
  if (most <= context) return;
  const size_t all = examples.size();
  std::string first;
  size_t kept = 0;
  for (size_t i = 0; i < all; ++i) {
    if (length_of(i) > context) {
      if (first.empty()) first = place_of(i).to_string();
      continue;
    }
    std::swap(examples[kept], examples[i]);
    if (!rest_of_rows_.empty()) std::swap(rest_of_rows_[kept], rest_of_rows_[i]);
    places_[kept++] = places_[i];
  }
  examples.resize(kept);
  places_.resize(kept);
  rest_of_rows_.resize(std::min(kept, rest_of_rows_.size()));
  const std::string remedy =
      most <= longest_context
          ? join("the longest needs --context ", most)
          : join("the longest has ", most, ", and this model reads at most ", longest_context);
  require(kept > 0, "every example is longer than the context of ", context, " tokens; ", remedy);
  require(was_chosen || 20 * (all - kept) <= all, all - kept, " of ", all,
          " examples are longer than the context of ", context, " tokens. The first is at ", first, ", and ",
          remedy, ". To leave them out, pass --context ", context);
  note(join("Left out ", all - kept, " of ", all, " examples, which are longer than the context of ", context,
            " tokens. The first is at ", first, ", and ", remedy));
}

std::string preview_of(const TokenExample& example, const ChatFormat& format, const Tokenizer& tokenizer) {
  constexpr int kMostTokensAtEachEnd = 60, kMostParts = 12;
  const auto decoded = [&](int64_t first, int64_t last) {
    return with_spellings_marked(std::span(example.ids).subspan(first, last - first), tokenizer);
  };
  std::string text;
  const int64_t size = example.length() + 1;
  int64_t end = 0;
  for (int64_t begin = 0, parts = 0; begin < size && parts < kMostParts; begin = end, ++parts) {
    while (end < size && example.is_scored[end] == example.is_scored[begin]) ++end;
    const std::string part = end - begin <= 3 * kMostTokensAtEachEnd
                                 ? decoded(begin, end)
                                 : decoded(begin, begin + kMostTokensAtEachEnd) + " [...] " +
                                       decoded(end - kMostTokensAtEachEnd, end);
    text += example.is_scored[begin] ? "\u27E6" + part + "\u27E7" : part;
  }
  return join("The first example, in ",
              format.name() == "own" ? "the chat template" : "the chat format " + format.name(),
              ". The loss counts what is between \u27E6 and \u27E7",
              text.find("\u2983") == std::string::npos
                  ? ""
                  : ", and what is between \u2983 and \u2984 only spells a special token",
              ":\n\n", text, end < size ? " [...]\n" : "\n");
}

}  // namespace ft::detail
