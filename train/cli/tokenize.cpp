#include <fmt/format.h>

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/model_chat_format.h"
#include "flashtape/train/cli/command.h"
#include "flashtape/train/tasks/chat_examples.h"

namespace ft::cli {
namespace {

struct TokenizeCommand : Command {
  TokenizeCommand(CLI::App& parent, const Task& own)
      : Command(parent, own, "tokenize",
                "Encode text into a token file for training, or print the token ids of text or chats",
                detail::kTokenize) {
    set_help("--data", "Data to encode: text files, rows of text or chats, or folders")->required();
    set_help("--tokenizer", "Tokenizer: char, byte, bpe, a tokenizer.json or a model's folder")->required();
    set_help("--vocab", "Vocabulary size for --tokenizer bpe; default: 4096");
    app.add_option("--out", out,
                   "Write the token file NAME.bin, and NAME.tokenizer.json; default: print the ids");
    app.add_flag("--overwrite", overwrite, "Replace the output files if they exist");
    flags.device = "cpu";
    describe_use({"--vocab", "--out"},
                 {"tokenize --tokenizer bpe --vocab 8192 --data corpus/ --out corpus.bin"});
  }
  int run() override;

  std::string out;
};

Tokenizer tokenizer_for(const Corpus& corpus, const Settings& settings) {
  return detail::make_tokenizer(settings.tokenizer.value_or(""),
                                [&](int64_t) { return settings.vocab.value_or(4096); }, false, {&corpus});
}

// Gives the ids piece by piece, and returns the number of bytes that were dropped.
int64_t encode(const Corpus& corpus, const Tokenizer& tokenizer,
               const std::function<void(std::vector<int32_t>)>& on_ids) {
  int64_t dropped = 0;
  corpus.encode(tokenizer, on_ids, &dropped);
  print_note(detail::describe_dropped(dropped));
  return dropped;
}

void print_ids(const TokenizeCommand& command, Corpus corpus) {
  corpus.allow_no_text();
  std::vector<int32_t> all;
  const int64_t dropped =
      encode(corpus, tokenizer_for(corpus, command.settings),
             [&](const std::vector<int32_t>& ids) { all.insert(all.end(), ids.begin(), ids.end()); });
  if (command.json) return print_json({{"ids", all}, {"dropped_bytes", dropped}});
  print_line(fmt::format("{}", fmt::join(all, " ")));
}

// Prints a line for each chat, as `train` would encode it.
void print_chats(const TokenizeCommand& command, const Corpus& corpus, const CompanionFiles& companions) {
  Settings settings = command.settings;
  const std::string name = settings.tokenizer.value_or("");
  require(name != "char" && name != "bpe", "the data is chats, and --tokenizer ", name,
          " is learned from text. Name a field to read as text with --text-field, or a model's folder as the "
          "tokenizer");
  SavedLanguageModel saved{nullptr, tokenizer_for(corpus, settings), companions};
  if (!settings.chat_format && !companions.chat_template())
    settings.chat_format = detail::default_chat_format(corpus, settings);
  const ChatFormat format = detail::format_for_data(settings, saved);
  detail::give_chat_format(saved, format, [](const std::string&) {});
  const Tokenizer tokenizer = saved.tokenizer.value_or(Tokenizer::bytes());
  const detail::ChatExamples chats(corpus, settings, format, tokenizer, print_note);
  print_note(detail::preview_of(chats.examples[0], format, tokenizer));
  for (size_t i = 0; i < chats.examples.size(); ++i) {
    const auto& [ids, is_scored] = chats.examples[i];
    command.json ? print_json({{"row", chats.place_of(i).number},
                               {"ids", ids},
                               {"scored", std::vector<int>(is_scored.begin(), is_scored.end())}})
                 : print_line(fmt::format("{}", fmt::join(ids, " ")));
  }
}

void write_token_file(const TokenizeCommand& command, const Corpus& corpus) {
  const std::string &out = command.out, beside = tokenizer_path_of(out);
  require(out.ends_with(".bin"), "a token file's name must end in .bin, unlike ", out);
  const bool tokenizer_is_in_place = detail::same_file(command.settings.tokenizer.value_or(""), beside);
  const std::vector<detail::Path> outputs{out, tokenizer_is_in_place ? "" : beside};
  int64_t tokens = 0, dropped = 0;
  int vocab = 0;
  const auto write = [&] {
    command.check_outputs({{outputs[0]}, {outputs[1]}}, corpus.files());
    const Tokenizer tokenizer = tokenizer_for(corpus, command.settings);
    TokenFileWriter file(out, vocab = tokenizer.size());
    if (const auto end_of_text = tokenizer.end_of_text(); end_of_text && !tokenizer.start_token())
      file.add(std::vector{*end_of_text});  // it precedes every document
    dropped = encode(corpus, tokenizer, [&](const std::vector<int32_t>& ids) { file.add(ids); });
    tokens = file.size();
    file.commit();
    if (!tokenizer_is_in_place) detail::write_small_file(beside, tokenizer.json());
  };
  const auto obstacle = [&] { return first_present(outputs); };
  command.write_unless_taken(out, obstacle, write);

  if (command.json) return print_json({{"tokens", tokens}, {"vocab", vocab}, {"dropped_bytes", dropped}});
  print_line(fmt::format("Wrote {} tokens, of a vocabulary of {}, to {}; their tokenizer is {}", tokens,
                         vocab, out, beside));
}

int TokenizeCommand::run() {
  note_no_effect(settings.vocab && settings.tokenizer != "bpe", "--vocab", "without --tokenizer bpe");
  const Corpus files = corpus();
  require(out.empty() || !settings.chat_format,
          "a token file has no loss mask, so it cannot hold chats; `train` reads them directly");
  if (!out.empty()) return write_token_file(*this, files), 0;
  const std::string name = settings.tokenizer.value_or("");
  const bool is_model = !detail::is_built_in_tokenizer(name) && std::filesystem::is_directory(name);
  const bool has_chats = detail::is_chat_data(files, settings, /*has_trained_model=*/is_model);
  has_chats ? print_chats(*this, files, is_model ? detail::companions_of(name) : CompanionFiles())
            : print_ids(*this, files);
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_tokenize(CLI::App& parent, const Task& task) {
  return std::make_unique<TokenizeCommand>(parent, task);
}

}  // namespace ft::cli
