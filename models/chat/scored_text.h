// Which letters of a rendered chat the loss counts.
#pragma once

#include "flashtape/models/chat/chat_template.h"

namespace ft::detail {

struct LetterRange {
  size_t begin, end;
};

// Goes by the template's `generation` tags.
std::vector<LetterRange> generated_ranges(jinja::TextView text, const std::vector<Message>& messages);
// Takes what follows each scored reply's prompt, up to its end token.
std::vector<LetterRange> reply_ranges(jinja::TextView text, const std::vector<Message>& messages,
                                      TemplateInput& input, const ChatTemplate::Markup& markup);

}  // namespace ft::detail
