#include "flashtape/train/run/chats.h"

#include "flashtape/models/vocabulary.h"
#include "flashtape/train/data/data_files.h"

namespace ft::detail {
namespace {

// A folder's other files, such as the README of a published data set, are no chats.
std::vector<Path> chat_files(const Corpus& corpus, const Settings& settings) {
  std::vector<Path> files = corpus.files();
  std::erase_if(files, [&](const Path& file) {
    const auto names_it = [&](const auto& paths) {
      return paths && std::ranges::count(*paths, file.string()) > 0;
    };
    return !is_json_lines(file) && !names_it(settings.data) && !names_it(settings.val_data);
  });
  return files.empty() ? corpus.files() : files;
}

std::optional<ChatFormat> own_format(const CompanionFiles& companions) {
  const std::optional<std::string> jinja = companions.chat_template();
  return jinja ? ChatFormat::recognise(*jinja) : std::nullopt;
}

const Tokenizer& tokenizer_for_chats(const SavedLanguageModel& saved) {
  if (!saved.tokenizer) fail("the model has no tokenizer to read chats with; name one with --tokenizer");
  return *saved.tokenizer;
}

// A base model's tokenizer may have a format's tokens, although the model was never trained on them.
std::vector<int32_t> new_or_untrained_tokens(const Gpt& model, const Tokenizer& before,
                                             const Tokenizer& after, const std::vector<std::string>& texts,
                                             bool ends_turns) {
  std::vector<int32_t> ids;
  for (const std::string& text : texts) {
    const int32_t id = after.added_token(text).value_or(0);
    if (id >= std::min(before.size(), model.vocab()) || (!ends_turns && looks_untrained(model, id)))
      ids.push_back(id);
  }
  return ids;
}

}  // namespace

std::string chat_format_choices() {
  std::string names;
  for (const std::string& name : ChatFormat::names()) names += (names.empty() ? "" : ", ") + name;
  return "--chat-format names one of " + names;
}

bool is_chat_data(const Corpus& corpus, const Settings& settings, const Note& note) {
  require(!settings.text_field || !settings.chat_format,
          "--text-field reads the data as text, and --chat-format as chats; give only one of them");
  if (settings.text_field || settings.chat_format) return settings.chat_format.has_value();
  // The first release read a file of another name as plain text, and a row that has a text as that text.
  const Path first = chat_files(corpus, settings)[0];
  if (!is_json_lines(first) && !settings.lora) return false;
  const RowKind kind = kind_of_first_row(first, settings.text());
  if (kind != RowKind::either) return kind == RowKind::chat;
  note(
      settings.lora
          ? "The rows are read as chats; --text-field text would read their 'text' instead"
          : "The rows' 'text' is read, and all of it is scored; --chat-format NAME would read them as chats");
  return settings.lora.has_value();
}

bool starts_with_pair_of_texts(const Corpus& corpus, const Settings& settings) {
  return first_row_is_pair_of_texts(chat_files(corpus, settings)[0], settings.text());
}

std::optional<ChatFormat> find_chat_format(const std::optional<std::string>& name,
                                           const CompanionFiles& companions) {
  std::optional<ChatFormat> own = own_format(companions);
  if (own && name.value_or(own->name) == own->name) return own;
  if (name) return ChatFormat::named(*name);
  require(!companions.chat_template(), "the chat template in the model's ",
          companions.texts.contains("chat_template.jinja") ? "chat_template.jinja" : "tokenizer_config.json",
          " is of no format that Flashtape knows; ", chat_format_choices());
  return std::nullopt;
}

ChatFormat format_for_data(const std::optional<std::string>& name, const SavedLanguageModel& saved) {
  const Tokenizer& tokenizer = tokenizer_for_chats(saved);
  if (std::optional<ChatFormat> format =
          name == "plain" ? std::nullopt : find_chat_format(name, saved.companions)) {
    // Today's date would change the data from one day to the next. The template has this one to fall back on.
    if (format->name == "llama3.2") format->system = ChatFormat::named("llama3.1").system;
    // A model that has always seen a start token keeps it in a format that is new to it.
    const std::optional<ChatFormat> own = own_format(saved.companions);
    const std::optional<int32_t> start = tokenizer.start_token();
    if (start && format->start_token.empty() && (!own || own->name != format->name))
      format->start_token = tokenizer.piece(*start);
    return *format;
  }
  const std::vector<int32_t> ends = saved.companions.end_tokens(tokenizer);
  require(!ends.empty(), "the model has no chat format, and no token that ends a text; ",
          chat_format_choices());
  return ChatFormat::plain(tokenizer, ends.back());
}

std::vector<int32_t> give_chat_format(SavedLanguageModel& saved, const ChatFormat& format, const Note& note) {
  if (const std::optional<ChatFormat> own = own_format(saved.companions); !own || own->name != format.name) {
    note(join("The model gets the chat format ", format.name,
              saved.companions.chat_template() ? ", whose template replaces its own" : ""));
    saved.companions.set_chat_template(format.jinja());
  }
  if (format.name == "plain") return {};
  std::vector<std::string> texts = format.role_tokens;
  texts.push_back(format.end_of_turn);
  if (!format.start_token.empty()) texts.push_back(format.start_token);
  const Tokenizer before = tokenizer_for_chats(saved);
  const bool has_all =
      std::ranges::all_of(texts, [&](const auto& text) { return before.added_token(text).has_value(); });
  const Tokenizer after = has_all ? before : before.with_special_tokens(texts);
  const int32_t end_of_turn = format.end_of_turn_id(after);
  // A model that stops at this token has been trained on the format.
  const bool ends_turns = std::ranges::count(saved.companions.end_tokens(before), end_of_turn) > 0;

  Gpt model = as_gpt(saved).model;
  std::vector<int32_t> ids = new_or_untrained_tokens(model, before, after, texts, ends_turns);
  require(ids.empty() || !saved.adapter, "the chat format ", format.name,
          " needs new tokens, which an adapter cannot get later on. ", kMergeFirst);
  draw_token_rows(model, ids);
  std::string listed;
  for (const int32_t id : ids) listed += " " + after.piece(id);
  if (!ids.empty()) note("The model gets new embeddings for the tokens" + listed);

  saved.companions.add_end_token(end_of_turn, after);
  saved.model = std::make_shared<Gpt>(model);
  saved.tokenizer = after;
  return ids;
}

ChatExamples::ChatExamples(const Corpus& corpus, const Settings& settings, const ChatFormat& format,
                           const Tokenizer& tokenizer, const Note& note) {
  format.end_of_turn_id(tokenizer);  // checks that the tokenizer has the format's tokens
  const std::vector<Path> files = chat_files(corpus, settings);
  if (files.size() < corpus.files().size())
    note("Skipped a folder's files that are not named .jsonl or .ndjson");
  std::map<Path, int64_t> of_each_file;
  for (const Path& file : files) {
    read_chats(file, settings.text(), [&](const Chat& chat, const RowPlace& place) {
      if (format.name == "plain" && !chat.is_pair_of_texts)
        fail(
            "without a chat format, only a 'prompt' and a 'completion' that are strings can be read. "
            "Training with "
            "--chat-format chatml gives a model one");
      examples.push_back(format.example(chat.messages, tokenizer));
      places.push_back(place);
      ++of_each_file[file];
      require(examples.back().length() >= 1, "it has no token to predict");
    });
  }
  require(!examples.empty(),
          files.size() == 1 ? files[0].string() + " is empty" : "the data files are all empty");
  std::vector<int64_t> counts;
  for (const Path& file : corpus.files()) counts.push_back(of_each_file[file]);
  corpus.require_data_from_each_path(counts, "has no chats, and chats cannot be mixed with text");
}

int64_t ChatExamples::longest() const {
  int64_t most = 0;
  for (const TokenExample& example : examples) most = std::max(most, example.length());
  return most;
}

void ChatExamples::keep_those_that_fit(int context, bool was_chosen, int longest_context, const Note& note) {
  const int64_t most = longest();
  if (most <= context) return;
  const size_t all = examples.size();
  const auto is_too_long = [&](const TokenExample& example) { return example.length() > context; };
  const std::string first =
      places[std::ranges::find_if(examples, is_too_long) - examples.begin()].to_string();
  size_t kept = 0;
  for (size_t i = 0; i < all; ++i) {
    if (is_too_long(examples[i])) continue;
    std::swap(examples[kept], examples[i]);
    std::swap(places[kept++], places[i]);
  }
  examples.resize(kept);
  places.resize(kept);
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

}  // namespace ft::detail
