#include "flashtape/train/run/chats.h"

#include "flashtape/models/vocabulary.h"
#include "flashtape/train/data/data_files.h"

namespace ft::detail {
namespace {

// The README of a published data set is no chat. With no file that is named as JSON, all are taken for that.
std::vector<Path> chat_files(const Corpus& corpus) {
  std::vector<Path> files;
  std::ranges::copy_if(corpus.files(), std::back_inserter(files), is_json_lines);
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
std::vector<int32_t> tokens_without_rows(const Gpt& model, const Tokenizer& before, const Tokenizer& after,
                                         const std::vector<std::string>& texts, bool has_chatted) {
  std::vector<int32_t> ids;
  for (const std::string& text : texts) {
    const int32_t id = after.added_token(text).value_or(0);
    if (id >= std::min(before.size(), model.vocab()) || (!has_chatted && looks_untrained(model, id)))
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

bool is_chat_data(const Corpus& corpus, const Settings& settings) {
  require(!settings.text_field || !settings.chat_format,
          "--text-field reads the data as text, and --chat-format as chats; give only one of them");
  if (settings.text_field || settings.chat_format) return settings.chat_format.has_value();
  return holds_chats(chat_files(corpus)[0], settings.text(), /*even_with_text=*/settings.lora.has_value());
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
  if (format.name == "plain") return {};
  std::vector<std::string> texts = format.role_tokens;
  texts.push_back(format.end_of_turn);
  if (!format.start_token.empty()) texts.push_back(format.start_token);
  const Tokenizer before = tokenizer_for_chats(saved);
  const bool has_all =
      std::ranges::all_of(texts, [&](const auto& text) { return before.added_token(text).has_value(); });
  const Tokenizer after = has_all ? before : before.with_special_tokens(texts);
  const int32_t end_of_turn = format.end_of_turn_id(after);
  const bool has_chatted = std::ranges::count(saved.companions.end_tokens(before), end_of_turn) > 0;

  Gpt model =
      as_gpt(saved, "a speedrun model cannot train on chats, since it would look back from one into another")
          .model;
  std::vector<int32_t> ids = tokens_without_rows(model, before, after, texts, has_chatted);
  require(
      ids.empty() || !saved.adapter, "the chat format ", format.name,
      " needs new tokens, which an adapter cannot get later on; export it to merge it, and start from that");
  draw_token_rows(model, ids);
  std::string listed;
  for (const int32_t id : ids) listed += " " + after.piece(id);
  if (!ids.empty()) note("New rows in the embedding for the tokens" + listed);

  if (const std::optional<ChatFormat> own = own_format(saved.companions); !own || own->name != format.name) {
    note(join("The model gets the chat format ", format.name,
              saved.companions.chat_template() ? ", whose template replaces its own" : ""));
    saved.companions.set_chat_template(format.jinja());
  }
  saved.companions.add_end_token(end_of_turn, after);
  saved.model = std::make_shared<Gpt>(model);
  saved.tokenizer = after;
  return ids;
}

ChatExamples::ChatExamples(const Corpus& corpus, const Settings& settings, const ChatFormat& format,
                           const Tokenizer& tokenizer, const Note& note) {
  format.end_of_turn_id(tokenizer);  // checks that the tokenizer has the format's tokens
  const std::vector<Path> files = chat_files(corpus);
  for (const Path& file : corpus.files()) {
    if (is_json_lines(files[0]) && !is_json_lines(file))
      note("Skipped " + file.string() + ", which is not JSON Lines");
  }
  for (const Path& file : files) {
    read_chats(file, settings.text(), [&](const Chat& chat, const RowPlace& place) {
      if (format.name == "plain" && !chat.is_pair_of_texts)
        fail("it is a chat, and the model has no chat format. To train it in one, add --chat-format chatml");
      examples.push_back(format.example(chat.messages, tokenizer));
      places.push_back(place);
      require(examples.back().length() >= 1, "it has no token to predict");
    });
  }
  require(!examples.empty(),
          files.size() == 1 ? files[0].string() + " is empty" : "the data files are all empty");
}

int64_t ChatExamples::longest() const {
  int64_t most = 0;
  for (const TokenExample& example : examples) most = std::max(most, example.length());
  return most;
}

void ChatExamples::keep_those_that_fit(int context, const Note& note) {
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
  require(kept > 0, "every example is longer than the context of ", context,
          " tokens; the longest needs --context ", most);
  note(join("Left out ", all - kept, " of ", all, " examples, which are longer than the context of ", context,
            " tokens. The first is at ", first, ", and the longest needs --context ", most));
}

}  // namespace ft::detail
