#include "flashtape/models/formats/model_chat_format.h"

#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/chat/chat_template.h"
#include "flashtape/models/vocabulary.h"

namespace ft {
namespace {

using namespace detail;

// A template that is to be replaced need not work.
std::optional<ChatFormat> own_if_it_writes_as(const ChatFormat& other, const SavedLanguageModel& saved) try {
  std::optional<ChatFormat> own = saved.companions.chat_format();
  return own && writes_the_same(*own, other, tokenizer_for_chats(saved)) ? own : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

const Tokenizer& detail::tokenizer_for_chats(const SavedLanguageModel& saved) {
  if (!saved.tokenizer) fail("the model has no tokenizer to read chats with; name one with --tokenizer");
  return *saved.tokenizer;
}

std::string detail::chat_format_choices() {
  std::string names;
  for (const std::string& name : ChatFormat::names()) names += name + ", ";
  return "--chat-format names one of " + names + "or a .jinja file";
}

bool detail::names_template_file(const std::string& name) {
  return name.find('/') != std::string::npos || name.ends_with(".jinja") || name.ends_with(".j2");
}

ChatFormat detail::choose_chat_format(const std::optional<std::string>& given,
                                      const SavedLanguageModel& saved) {
  const Tokenizer& tokenizer = tokenizer_for_chats(saved);
  const std::string name = given.value_or(saved.companions.chat_template() ? "own" : "plain");
  if (name == "own") {
    const std::optional<ChatFormat> own = saved.companions.chat_format();
    if (!own) fail("the model has no chat template of its own; ", chat_format_choices());
    return *own;
  }
  if (name == "plain") {
    const std::vector<int32_t> ends = saved.companions.end_tokens(tokenizer);
    require(!ends.empty(), "the model has no chat format, and no token that ends a text; ",
            chat_format_choices());
    return ChatFormat::plain(tokenizer, ends.back());
  }
  if (names_template_file(name)) {
    const std::string text = read_small_file(name);
    return explaining("cannot use " + name,
                      [&] { return ChatFormat(text, saved.companions.special_tokens()); });
  }
  // A model that has always seen a start token keeps it in a format that is new to it.
  const std::optional<int32_t> start = tokenizer.start_token();
  ChatFormat named = ChatFormat::named(name, start ? tokenizer.piece(*start) : "");
  for (const ChatFormat& like : {named, ChatFormat::named(name)}) {
    if (const std::optional<ChatFormat> own = own_if_it_writes_as(like, saved)) return *own;
  }
  return named;
}

FormatTokens detail::give_chat_format(SavedLanguageModel& saved, const ChatFormat& format,
                                      const std::function<void(const std::string&)>& note) {
  const std::optional<std::string> own = saved.companions.chat_template();
  if (own != format.jinja()) {
    note(join("The model gets ",
              format.name() == "own" ? "a chat template" : "the chat format " + format.name(),
              own ? ", which replaces its own" : ""));
    saved.companions.set_chat_template(format.jinja());
  }
  if (format.name() == "plain") return {};
  const Tokenizer before = tokenizer_for_chats(saved);
  std::vector<std::string> texts = format.tokens();
  const auto is_new = [&](const std::string& text) { return !before.added_token(text); };
  if (own == format.jinja()) std::erase_if(texts, is_new);  // It has learned to spell those out.
  const Tokenizer after = std::ranges::any_of(texts, is_new) ? before.with_special_tokens(texts) : before;
  const std::vector<int32_t> ends = format.end_tokens(after);
  FormatTokens tokens{
      .known_before = before.size(),
      .ends_turns = ends.empty() || std::ranges::count(saved.companions.end_tokens(before), ends[0]) > 0};
  for (const std::string& text : texts) tokens.ids.push_back(after.added_token(text).value_or(0));
  if (!ends.empty()) saved.companions.add_end_token(ends[0], after);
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

}  // namespace ft
