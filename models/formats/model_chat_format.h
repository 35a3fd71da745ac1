// Which chat format a model has, and how it gets another.
#pragma once

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/formats/saved_model.h"

namespace ft::detail {

const Tokenizer& tokenizer_for_chats(const SavedLanguageModel& saved);  // throws if it has none
// The part of an error message that lists the formats.
std::string chat_format_choices();
bool names_template_file(const std::string& name);
// The format that --chat-format names: "own", "plain", a file, or a named one. The model's own template
// stands for a named one if it writes the same. By default, it is the model's own, or else "plain".
ChatFormat choose_chat_format(const std::optional<std::string>& given, const SavedLanguageModel& saved);

// The ids of a format's special tokens, for a model that is given the format.
struct FormatTokens {
  // Draws rows for the tokens that the model lacks or has not been trained on, and returns those.
  std::vector<int32_t> draw_rows(LanguageModel& model) const;

  std::vector<int32_t> ids{};
  int known_before = 0;     // the size of the model's own tokenizer
  bool ends_turns = false;  // A model that stops at the end of a turn has been trained on the format.
};
// Makes this the model's format: its tokenizer gets the format's special tokens, and its companion files a
// template and an end token. It does not touch the weights.
FormatTokens give_chat_format(SavedLanguageModel& saved, const ChatFormat& format,
                              const std::function<void(const std::string&)>& note);

}  // namespace ft::detail
