#include "flashtape/train/data/chat_file.h"

#include <algorithm>

#include "flashtape/train/data/data_source.h"
#include "flashtape/train/data/row_meaning.h"

namespace ft {

using namespace detail;

bool Chat::has_scored_reply() const {
  return std::ranges::any_of(
      messages, [](const Message& message) { return message.role == "assistant" && message.is_scored; });
}

void read_chats(const Path& file, const TextOptions& options,
                const std::function<void(const Chat&, const RowPlace&)>& on_chat) {
  DataSource source(file, options, DataSource::Otherwise::json);
  source.read_rows(
      [&](Row row, int /*thread*/) {
        return RowMeaning(std::move(row), options, source.has_only_text()).chat();
      },
      [&](const Chat& chat, const RowPlace& place) {
        if (chat.has_scored_reply())
          explaining("cannot use " + place.to_string(), [&] { on_chat(chat, place); });
      });
}

}  // namespace ft
