#include <fmt/format.h>

#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct TokenizeCommand : Command {
  TokenizeCommand(CLI::App& parent, const Task& own)
      : Command(parent, own, "tokenize", "Encode text into a token file for training, or print its token ids",
                detail::kTokenize) {
    set_help("--data", "Text to encode: text files, JSON Lines or folders")->required();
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

// A tokenizer and the corpus that it is to encode. The corpus is read once, since it may come from a pipe.
class Encoding {
 public:
  Encoding(const Corpus& corpus, const Settings& settings)
      : corpus_(corpus),
        tokenizer_(detail::make_tokenizer(
            settings.tokenizer.value_or(""), settings.vocab, false,
            [&](bool end_of_text) { return text_.emplace(corpus.text(end_of_text)); })) {}

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // Gives the ids piece by piece, and returns the number of bytes that were dropped.
  int64_t run(const std::function<void(const std::vector<int32_t>&)>& on_ids) const {
    int64_t dropped = 0;
    text_ ? on_ids(tokenizer_.encode(*text_, &dropped)) : corpus_.encode(tokenizer_, on_ids, &dropped);
    print_note(detail::describe_dropped(dropped));
    return dropped;
  }

 private:
  const Corpus& corpus_;
  std::optional<std::string> text_;  // if the tokenizer was made from it
  Tokenizer tokenizer_;
};

void print_ids(const TokenizeCommand& command, const Corpus& corpus) {
  std::vector<int32_t> all;
  const int64_t dropped = Encoding(corpus, command.settings).run([&](const std::vector<int32_t>& ids) {
    all.insert(all.end(), ids.begin(), ids.end());
  });
  if (command.json) return print_json({{"ids", all}, {"dropped_bytes", dropped}});
  print_line(fmt::format("{}", fmt::join(all, " ")));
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
    const Encoding encoding(corpus, command.settings);
    const Tokenizer& tokenizer = encoding.tokenizer();
    TokenFileWriter file(out, vocab = tokenizer.size());
    if (const auto end_of_text = tokenizer.end_of_text(); end_of_text && !tokenizer.start_token())
      file.add(std::vector{*end_of_text});  // it precedes every document
    dropped = encoding.run([&](const std::vector<int32_t>& ids) {
      file.add(ids);
      show_progress(fmt::format("{} tokens", file.size()));
    });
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
  out.empty() ? print_ids(*this, files) : write_token_file(*this, files);
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_tokenize(CLI::App& parent, const Task& task) {
  return std::make_unique<TokenizeCommand>(parent, task);
}

}  // namespace ft::cli
