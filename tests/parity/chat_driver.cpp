// flashtape_parity_chat FOLDER: the format of the folder's chat template, Flashtape's own template for it,
// and the ids for each line of the input, which is a JSON list of messages. If those end with a reply, they
// are an example to train on, and "scored" has its mask; otherwise they are a prompt.
#include <iostream>

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/formats/companion_files.h"

int main(int argc, char** argv) try {
  using ft::detail::Json;
  ft::require(argc == 2, "usage: flashtape_parity_chat FOLDER");
  const auto format =
      ft::ChatFormat::recognise(ft::CompanionFiles::load(argv[1]).chat_template().value_or(""));
  Json ids = Json::array(), scored = Json::array();
  for (std::string line; format && std::getline(std::cin, line);) {
    std::vector<ft::Message> messages;
    for (const Json& message : ft::detail::parse_json(line))
      messages.push_back({message.at("role"), message.at("content")});
    const ft::Tokenizer tokenizer = ft::Tokenizer::load(argv[1]);
    const ft::TokenExample example = messages.back().role == "assistant"
                                         ? format->example(messages, tokenizer)
                                         : ft::TokenExample{format->prompt(messages, tokenizer), {}};
    ids.push_back(example.ids);
    scored.push_back(example.is_scored);
  }
  std::cout << ft::detail::to_text(Json{{"format", format ? Json(format->name) : Json()},
                                        {"template", format ? format->jinja() : ""},
                                        {"ids", ids},
                                        {"scored", scored}});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
