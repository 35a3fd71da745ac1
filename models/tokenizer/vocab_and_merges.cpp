// Before tokenizer.json, a GPT-2 tokenizer was a vocabulary, a list of merges, and settings in three optional
// files.
#include <map>

#include "flashtape/core/files/files.h"
#include "flashtape/core/files/json.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft::detail {
namespace {

Json read_object(const Path& file) {
  if (!present(file)) return Json::object();
  return explaining(file.filename(), [&] {
    Json json = parse_json(read_small_file(file));
    require(json.is_object(), "expected a JSON object");
    return json;
  });
}

// The tokens that are cut out of the text before BPE, as tokenizer.json lists them.
Json added_tokens(const Path& folder, const Json& vocabulary, const Json& config) {
  std::map<int64_t, Json> by_id;
  const auto add = [&](const Json& token, const Json& id) {  // a token is its text, or an object with options
    Json entry{{"id", id},        {"special", true}, {"normalized", false}, {"single_word", false},
               {"lstrip", false}, {"rstrip", false}};
    entry.update(token.is_string() ? Json{{"content", token}} : token);
    entry.erase("__type");
    by_id[natural(id)] = entry;
  };
  Json special{{"bos_token", kEndOfText}, {"eos_token", kEndOfText}, {"unk_token", kEndOfText}};
  special.update(config);
  special.update(read_object(folder / "special_tokens_map.json"));
  for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token", "additional_special_tokens"}) {
    const Json& named = member(special, key);
    for (const Json& token : named.is_array() ? named : Json::array({named})) {
      const Json& text = token.is_object() ? member(token, "content") : token;
      if (text.is_string() && vocabulary.contains(text)) add(token, vocabulary.at(text));
    }
  }
  const Json older_list = read_object(folder / "added_tokens.json");
  for (const auto& token : older_list.items()) add(token.key(), token.value());
  for (const auto& token : member(config, "added_tokens_decoder").items())
    add(token.value(), parse_json(token.key()));

  Json tokens = Json::array();
  for (const auto& [id, entry] : by_id) tokens.push_back(entry);
  return tokens;
}

}  // namespace

std::string convert_vocab_and_merges(const Path& folder) {
  const Json config = read_object(folder / "tokenizer_config.json"),
             vocabulary = read_object(folder / "vocab.json");
  const auto kind = get_or<std::string>(config, "tokenizer_class", "GPT2Tokenizer");
  require(kind.starts_with("GPT2Tokenizer"), "vocab.json and merges.txt do not say how a ", excerpt(kind),
          " splits text. Save the tokenizer with transformers, which writes a tokenizer.json");
  for (const char* key : {"add_bos_token", "add_eos_token"})
    require(!get_or(config, key, false), key, " is true, which is not supported");

  Json merges = Json::array();
  std::istringstream lines(read_small_file(folder / "merges.txt"));
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  const Json byte_level{{"type", "ByteLevel"},
                        {"add_prefix_space", get_or(config, "add_prefix_space", false)},
                        {"trim_offsets", true},
                        {"use_regex", true}};
  return to_text(Json{{"version", "1.0"},
                      {"added_tokens", added_tokens(folder, vocabulary, config)},
                      {"pre_tokenizer", byte_level},
                      {"decoder", byte_level},
                      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", merges}}}});
}

}  // namespace ft::detail
