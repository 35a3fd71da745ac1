// Chats in a data file of any container. docs/data.md lists the fields that make a row a chat.
#pragma once

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/train/data/text_file.h"

namespace ft {

struct Chat {
  bool has_scored_reply() const;

  std::vector<Message> messages;
  std::string variables{};        // for the template, as in ChatFormat, such as the row's tools
  bool is_pair_of_texts = false;  // one prompt and its reply as strings, usable without a chat format
};

// Calls `on_chat` for each row that has a reply to learn from. If a row is malformed, or the call throws, the
// error names the file and the line.
void read_chats(const std::filesystem::path& file, const TextOptions& options,
                const std::function<void(const Chat& chat, const RowPlace& place)>& on_chat);

}  // namespace ft
