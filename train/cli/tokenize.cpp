#include <fmt/format.h>

#include "flashtape/models/files/files.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/ingredients.h"

namespace ft::cli {

int tokenize(const Context& context) {
  const Arguments& args = context.args;
  const Corpus corpus = context.corpus();
  require(args.out.empty() || args.out.ends_with(".bin"), "a token file's name must end in .bin, unlike ",
          args.out);
  const std::string beside = tokenizer_path_of(args.out);
  require(args.out.empty() || args.overwrite || !(detail::present(args.out) || detail::present(beside)),
          detail::present(args.out) ? args.out : beside,
          " is already there; choose another --out, or pass --overwrite");
  std::optional<std::string> whole;  // if the tokenizer is made from it
  const Tokenizer tokenizer =
      detail::make_tokenizer(context.settings.tokenizer.value_or(""), context.settings.vocab, false,
                             [&](bool end_of_text) { return whole.emplace(corpus.text(end_of_text)); });
  const std::optional<int32_t> end_of_text = tokenizer.end_of_text();

  std::optional<TokenFileWriter> file;
  if (!args.out.empty()) {
    detail::make_folder(std::filesystem::absolute(args.out).parent_path());
    file.emplace(args.out, tokenizer.size());
  }
  if (file && end_of_text) file->add(std::vector{*end_of_text});  // there it precedes every document
  std::vector<int32_t> all;
  int64_t dropped = 0;
  const auto encode = [&](std::string_view text) {
    const std::vector<int32_t> ids = tokenizer.encode(text, &dropped);
    if (!file) return void(all.insert(all.end(), ids.begin(), ids.end()));
    file->add(ids);
    show_progress(fmt::format("{} tokens", file->size()));
  };
  whole ? encode(*whole) : corpus.read(end_of_text.has_value(), encode);
  print_note(detail::describe_dropped(dropped));

  if (!file) {
    args.json ? print_json({{"ids", all}, {"dropped_bytes", dropped}})
              : print_line(fmt::format("{}", fmt::join(all, " ")));
    return 0;
  }
  detail::write_small_file(beside, tokenizer.json());
  file->commit();
  args.json ? print_json({{"tokens", file->size()}, {"vocab", tokenizer.size()}, {"dropped_bytes", dropped}})
            : print_line(fmt::format("Wrote {} tokens, of a vocabulary of {}, to {}, and the tokenizer to {}",
                                     file->size(), tokenizer.size(), args.out, beside));
  return 0;
}

}  // namespace ft::cli
