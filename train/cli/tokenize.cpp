#include <fmt/format.h>

#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/prepare.h"

namespace ft::cli {
namespace {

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

void print_ids(const Context& context, const Corpus& corpus) {
  std::vector<int32_t> all;
  const int64_t dropped = Encoding(corpus, context.settings).run([&](const std::vector<int32_t>& ids) {
    all.insert(all.end(), ids.begin(), ids.end());
  });
  if (context.args.json) return print_json({{"ids", all}, {"dropped_bytes", dropped}});
  print_line(fmt::format("{}", fmt::join(all, " ")));
}

void write_token_file(const Context& context, const Corpus& corpus) {
  const std::string &out = context.args.out, beside = tokenizer_path_of(out);
  require(out.ends_with(".bin"), "a token file's name must end in .bin, unlike ", out);
  const bool tokenizer_is_in_place = detail::same_file(context.settings.tokenizer.value_or(""), beside);
  const std::vector<detail::Path> outputs{out, tokenizer_is_in_place ? "" : beside};
  int64_t tokens = 0, dropped = 0;
  int vocab = 0;
  const auto write = [&] {
    context.check_outputs({{outputs[0]}, {outputs[1]}}, corpus.files());
    const Encoding encoding(corpus, context.settings);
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
  write_unless_taken(context, out, obstacle, write);

  if (context.args.json)
    return print_json({{"tokens", tokens}, {"vocab", vocab}, {"dropped_bytes", dropped}});
  print_line(fmt::format("Wrote {} tokens, of a vocabulary of {}, to {}; their tokenizer is {}", tokens,
                         vocab, out, beside));
}

}  // namespace

int tokenize(const Context& context) {
  const Settings& settings = context.settings;
  note_no_effect(settings.vocab && settings.tokenizer != "bpe", "--vocab", "without --tokenizer bpe");
  const Corpus corpus = context.corpus();
  context.args.out.empty() ? print_ids(context, corpus) : write_token_file(context, corpus);
  return 0;
}

}  // namespace ft::cli
