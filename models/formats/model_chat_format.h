// Which chat format a model has, and how it gets another.
#pragma once

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/formats/saved_model.h"

namespace ft::detail {

// The part of an error message that lists the formats.
std::string chat_format_choices();
// That of this name, or else of the model's template. A model with neither gets nothing, and a template of no
// known format is an error.
std::optional<ChatFormat> find_chat_format(const std::optional<std::string>& name,
                                           const CompanionFiles& companions);
// The same to read data in. With neither, it is "plain", which takes only pairs of texts.
ChatFormat format_for_data(const std::optional<std::string>& name, const SavedLanguageModel& saved);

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
