// Chats in JSON Lines or in a JSON array. Each row is recognised by its fields:
//   messages                      a list of `role` and `content`
//   conversations                 a list of `from` and `value`, as in ShareGPT
//   prompt, completion            two strings, or two lists of messages; only the completion is scored
//   instruction, input, output    as in Alpaca; or `context` and `response` for the last two, as in Dolly
#pragma once

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/train/data/text_file.h"

namespace ft {

struct Chat {
  std::vector<Message> messages;
  bool is_pair_of_texts = false;  // a prompt and a completion as strings, usable without a chat format
};

// Calls `on_chat` for each row. If a row is malformed, or the call throws, the error names the file and the
// line.
void read_chats(const std::filesystem::path& file, const TextOptions& options,
                const std::function<void(const Chat& chat, const RowPlace& place)>& on_chat);

namespace detail {
// The kind of a file's first row. A row with both a "text" field and a chat's fields is `either`. Only
// regular files are inspected, since a pipe cannot be read twice.
enum class RowKind : uint8_t { other, chat, either };
RowKind kind_of_first_row(const std::filesystem::path& file, const TextOptions& options);
bool first_row_is_pair_of_texts(const std::filesystem::path& file, const TextOptions& options);
}  // namespace detail

}  // namespace ft
