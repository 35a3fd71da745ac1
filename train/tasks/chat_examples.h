// What the commands that read chats share: telling chats from text, and reading their examples.
#pragma once

#include "flashtape/train/data/chat_file.h"
#include "flashtape/train/tasks/data_settings.h"

namespace ft::detail {

// By the first row of the data, unless the settings name a chat format or a field. A row that has both a text
// and a chat is a chat for any trained model. A new one cannot learn from chats, so it reads the text.
bool is_chat_data(const Corpus& corpus, const Settings& settings, bool has_trained_model);

// The format that suits the data's first chat, for a model that has no template.
std::string default_chat_format(const Corpus& corpus, const Settings& settings);
// The format that the settings name, as data is read in it.
ChatFormat format_for_data(const Settings& settings, const SavedLanguageModel& saved);

// What is read of a row: a chat to learn, a chosen and a rejected one, or a prompt to answer.
enum class RowKind : uint8_t { chats, pairs, prompts };

// By the first row of the data.
bool has_pairs(const Corpus& corpus, const Settings& settings);

struct ChatRow {
  std::vector<int32_t> prompt() const { return {example.ids.begin(), example.ids.end() - 1}; }

  // The chat, or the chosen one. For a prompt, one scored token stands for the reply, so its length() is the
  // prompt's.
  TokenExample example{};
  TokenExample rejected{};
  // These two are only for a prompt, and are as in Answer.
  std::optional<std::string> reference{};
  std::string json{};
  RowPlace place{};
};

class ChatExamples {
 public:
  // Reads and checks every row, on all threads.
  ChatExamples(const Corpus& corpus, const Settings& settings, const ChatFormat& format,
               const Tokenizer& tokenizer, const Note& note, RowKind kind = RowKind::chats);

  int64_t length_of(size_t example) const;  // or of its rejected chat, if that is longer
  int64_t longest() const;
  RowPlace place_of(size_t example) const;
  bool share_file(size_t a, size_t b) const { return places_[a].file == places_[b].file; }
  // Takes out the examples that are too long, with a note that counts them, and that advises a longer context
  // up to `longest_context`. Throws if none is left; or if over a twentieth are too long for a context that
  // the user did not choose.
  void keep_those_that_fit(int context, bool was_chosen, int longest_context, const Note& note);

  std::vector<ChatRow> take_rows();  // of pairs or prompts

  std::vector<TokenExample> examples;

 private:
  struct Place {
    size_t file;
    int64_t number;
  };
  std::vector<RowPlace> files_;
  std::vector<Place> places_;
  std::vector<ChatRow> rest_of_rows_;  // Chats have none.
};

// An example's text, with the scored parts in brackets. The middle of a long part is left out.
std::string preview_of(const TokenExample& example, const ChatFormat& format, const Tokenizer& tokenizer);

}  // namespace ft::detail
