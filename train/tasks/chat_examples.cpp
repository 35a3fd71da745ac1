#include "flashtape/train/tasks/chat_examples.h"

#include "flashtape/train/data/data_files.h"

namespace ft::detail {
namespace {

// A folder's other files, such as the README of a published data set, are no chats.
std::vector<Path> chat_files(const Corpus& corpus, const Settings& settings) {
  std::vector<Path> files = corpus.files();
  std::erase_if(files, [&](const Path& file) {
    const auto names_it = [&](const auto& paths) {
      return paths && std::ranges::count(*paths, file.string()) > 0;
    };
    return !is_json_lines(file) && !names_it(settings.data) && !names_it(settings.val_data);
  });
  return files.empty() ? corpus.files() : files;
}

}  // namespace

bool is_chat_data(const Corpus& corpus, const Settings& settings, const Note& note) {
  require(!settings.text_field || !settings.chat_format,
          "--text-field reads the data as text, and --chat-format as chats; give only one of them");
  if (settings.text_field || settings.chat_format) return settings.chat_format.has_value();
  // The first release read a file of another name as plain text, and a row that has a text as that text.
  const Path first = chat_files(corpus, settings)[0];
  if (!is_json_lines(first) && !settings.lora) return false;
  const RowKind kind = kind_of_first_row(first, settings.text());
  if (kind != RowKind::either) return kind == RowKind::chat;
  note(
      settings.lora
          ? "The rows are read as chats; --text-field text would read their 'text' instead"
          : "The rows' 'text' is read, and all of it is scored; --chat-format NAME would read them as chats");
  return settings.lora.has_value();
}

bool starts_with_pair_of_texts(const Corpus& corpus, const Settings& settings) {
  return first_row_is_pair_of_texts(chat_files(corpus, settings)[0], settings.text());
}

ChatExamples::ChatExamples(const Corpus& corpus, const Settings& settings, const ChatFormat& format,
                           const Tokenizer& tokenizer, const Note& note) {
  format.end_of_turn_id(tokenizer);  // checks that the tokenizer has the format's tokens
  const std::vector<Path> files = chat_files(corpus, settings);
  if (files.size() < corpus.files().size())
    note("Skipped a folder's files that are not named .jsonl or .ndjson");
  std::map<Path, int64_t> of_each_file;
  for (const Path& file : files) {
    read_chats(file, settings.text(), [&](const Chat& chat, const RowPlace& place) {
      if (format.name == "plain" && !chat.is_pair_of_texts)
        fail(
            "without a chat format, only a 'prompt' and a 'completion' that are strings can be read. "
            "Training with "
            "--chat-format chatml gives a model one");
      examples.push_back(format.example(chat.messages, tokenizer));
      places.push_back(place);
      ++of_each_file[file];
      require(examples.back().length() >= 1, "it has no token to predict");
    });
  }
  require(!examples.empty(),
          files.size() == 1 ? files[0].string() + " is empty" : "the data files are all empty");
  std::vector<int64_t> counts;
  for (const Path& file : corpus.files()) counts.push_back(of_each_file[file]);
  corpus.require_data_from_each_path(counts, "has no chats, and chats cannot be mixed with text");
}

int64_t ChatExamples::longest() const {
  int64_t most = 0;
  for (const TokenExample& example : examples) most = std::max(most, example.length());
  return most;
}

void ChatExamples::keep_those_that_fit(int context, bool was_chosen, int longest_context, const Note& note) {
  const int64_t most = longest();
  if (most <= context) return;
  const size_t all = examples.size();
  const auto is_too_long = [&](const TokenExample& example) { return example.length() > context; };
  const std::string first =
      places[std::ranges::find_if(examples, is_too_long) - examples.begin()].to_string();
  size_t kept = 0;
  for (size_t i = 0; i < all; ++i) {
    if (is_too_long(examples[i])) continue;
    std::swap(examples[kept], examples[i]);
    std::swap(places[kept++], places[i]);
  }
  examples.resize(kept);
  places.resize(kept);
  const std::string remedy =
      most <= longest_context
          ? join("the longest needs --context ", most)
          : join("the longest has ", most, ", and this model reads at most ", longest_context);
  require(kept > 0, "every example is longer than the context of ", context, " tokens; ", remedy);
  require(was_chosen || 20 * (all - kept) <= all, all - kept, " of ", all,
          " examples are longer than the context of ", context, " tokens. The first is at ", first, ", and ",
          remedy, ". To leave them out, pass --context ", context);
  note(join("Left out ", all - kept, " of ", all, " examples, which are longer than the context of ", context,
            " tokens. The first is at ", first, ", and ", remedy));
}

}  // namespace ft::detail
