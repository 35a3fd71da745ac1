#include "flashtape/models/formats/model_chat_format.h"

#include "flashtape/models/vocabulary.h"

namespace ft::detail {
namespace {

std::optional<ChatFormat> own_format(const CompanionFiles& companions) {
  const std::optional<std::string> jinja = companions.chat_template();
  return jinja ? ChatFormat::recognise(*jinja) : std::nullopt;
}

const Tokenizer& tokenizer_for_chats(const SavedLanguageModel& saved) {
  if (!saved.tokenizer) fail("the model has no tokenizer to read chats with; name one with --tokenizer");
  return *saved.tokenizer;
}

}  // namespace

std::string chat_format_choices() {
  std::string names;
  for (const std::string& name : ChatFormat::names()) names += (names.empty() ? "" : ", ") + name;
  return "--chat-format names one of " + names;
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

FormatTokens give_chat_format(SavedLanguageModel& saved, const ChatFormat& format,
                              const std::function<void(const std::string&)>& note) {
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
  FormatTokens tokens{.known_before = before.size(),
                      .ends_turns = std::ranges::count(saved.companions.end_tokens(before), end_of_turn) > 0};
  for (const std::string& text : texts) tokens.ids.push_back(after.added_token(text).value_or(0));
  saved.companions.add_end_token(end_of_turn, after);
  saved.tokenizer = after;
  return tokens;
}

// A base model's tokenizer may have a format's tokens, although the model was never trained on them.
std::vector<int32_t> FormatTokens::draw_rows(LanguageModel& model) const {
  std::vector<int32_t> drawn;
  for (const int32_t id : ids) {
    if (id >= std::min(known_before, model.vocab()) || (!ends_turns && looks_untrained(model, id)))
      drawn.push_back(id);
  }
  draw_token_rows(model, drawn);
  return drawn;
}

}  // namespace ft::detail
