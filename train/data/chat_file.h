// Chats in JSON Lines or in a JSON array. Each row is recognised by its fields:
//   messages                      a list of `role` and `content`
//   conversations                 a list of `from` and `value`, as in ShareGPT
//   prompt, completion            two strings, or two lists of messages; only the completion is scored
//   instruction, input, output    as in Alpaca
#pragma once

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/train/data/text_file.h"

namespace ft {

struct Chat {
  std::vector<Message> messages;
  bool is_pair_of_texts = false;  // which a model with no chat format can read too
};

// Calls `on_chat` for each row. If a row is malformed, or the call throws, the error names the file and the
// line.
void read_chats(const std::filesystem::path& file, const TextOptions& options,
                const std::function<void(const Chat& chat, const RowPlace& place)>& on_chat);

// Whether the first row of a regular file of JSON Lines is a chat. One that has a "text" field too counts
// only if `even_with_text`.
bool holds_chats(const std::filesystem::path& file, const TextOptions& options, bool even_with_text = false);

}  // namespace ft
