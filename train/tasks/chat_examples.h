// What training and evaluation on chats share: telling chats from text, and reading their examples.
#pragma once

#include "flashtape/train/data/chat_file.h"
#include "flashtape/train/tasks/data_settings.h"

namespace ft::detail {

// By the first row of the data, unless --text-field or --chat-format settles it.
bool is_chat_data(const Corpus& corpus, const Settings& settings, const Note& note);

// Whether the first row is a prompt and a completion as strings, which need no chat format.
bool starts_with_pair_of_texts(const Corpus& corpus, const Settings& settings);

struct ChatExamples {
  // Reads and checks every row.
  ChatExamples(const Corpus& corpus, const Settings& settings, const ChatFormat& format,
               const Tokenizer& tokenizer, const Note& note);

  int64_t longest() const;
  // Takes out the examples that are too long, with a note that counts them, and that advises a longer context
  // up to `longest_context`. Throws if none is left; or if over a twentieth are too long for a context that
  // the user did not choose.
  void keep_those_that_fit(int context, bool was_chosen, int longest_context, const Note& note);

  std::vector<TokenExample> examples;
  std::vector<RowPlace> places;
};

}  // namespace ft::detail
