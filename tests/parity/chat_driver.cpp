// flashtape_parity_chat FOLDER: runs chat templates with the folder's tokenizer. Each line of the input has a
// "template", or the name of a "format", and "chats". Those are rows with "messages", and any "tools". For
// each, a line of the output has its "text" and "prompt", and its example's "ids" and "scored", or the errors
// instead.
#include <iostream>

#include "flashtape/models/formats/companion_files.h"
#include "flashtape/train/data/row_meaning.h"

namespace {

using namespace ft;
using namespace ft::detail;

Json result_of(const ChatFormat& format, const Row& row, const Tokenizer& tokenizer) {
  const TextOptions options;
  const Chat chat = RowMeaning(row, options, false).chat();
  Json result;
  const auto attempt = [&](const std::string& key, const std::function<Json()>& make) {
    try {
      result[key] = make();
    } catch (const Error& error) {
      result[key + "_error"] = error.what();
    }
  };
  attempt("text", [&] { return format.text(chat.messages, tokenizer, chat.variables, false); });
  attempt("prompt", [&] { return format.text(chat.messages, tokenizer, chat.variables); });
  attempt("ids", [&] {
    const TokenExample example = format.example(chat.messages, tokenizer, chat.variables);
    result["scored"] = example.is_scored;
    return example.ids;
  });
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 2, "usage: flashtape_parity_chat FOLDER");
  const Tokenizer tokenizer = Tokenizer::load(argv[1]);
  const auto special_tokens = CompanionFiles::load(argv[1]).special_tokens();
  for (std::string line; std::getline(std::cin, line);) {
    const Row request = parse_ordered(line);
    Json results = Json::array();
    try {
      const ChatFormat format = request.contains("format")
                                    ? ChatFormat::named(request["format"].get<std::string>())
                                    : ChatFormat(request["template"], special_tokens);
      for (const Row& row : request["chats"]) results.push_back(result_of(format, row, tokenizer));
      std::cout << to_text(Json{{"template", format.jinja()}, {"results", results}}) << '\n';
    } catch (const Error& error) {
      std::cout << to_text(Json{{"error", error.what()}}) << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
