// flashtape_parity_chat FOLDER: the format of the folder's chat template, and the prompt's ids for each line
// of the input, which is a JSON list of messages.
#include <iostream>

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/formats/companion_files.h"

int main(int argc, char** argv) try {
  using ft::detail::Json;
  ft::require(argc == 2, "usage: flashtape_parity_chat FOLDER");
  const auto format =
      ft::ChatFormat::recognise(ft::CompanionFiles::load(argv[1]).chat_template().value_or(""));
  Json prompts = Json::array();
  for (std::string line; format && std::getline(std::cin, line);) {
    std::vector<ft::Message> messages;
    for (const Json& message : ft::detail::parse_json(line))
      messages.push_back({message.at("role"), message.at("content")});
    prompts.push_back(format->prompt(messages, ft::Tokenizer::load(argv[1])));
  }
  std::cout << ft::detail::to_text(Json{{"format", format ? Json(format->name) : Json()}, {"ids", prompts}});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
