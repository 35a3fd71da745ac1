// What a tokenizer.json says, in the form that encoding needs.
#pragma once

#include <unordered_map>

#include "flashtape/models/tokenizer/bpe.h"
#include "flashtape/models/tokenizer/tokenizer.h"
#include "flashtape/models/tokenizer/words.h"

namespace ft {

struct Tokenizer::Model {
  // Tokens that are cut out of the text as they stand, by their first byte, and the longest first.
  using AddedTokens = std::array<std::vector<int32_t>, 256>;

  std::string json;
  std::vector<std::string> pieces;
  std::array<AddedTokens, 2> added;  // the second kind ("normalized") is looked for in what the first leaves
  std::optional<int32_t> end_of_text;

  bool byte_level = false;
  std::unordered_map<char32_t, int32_t> characters;  // if not

  std::optional<detail::WordFinder::Pattern> digits;
  bool prefix_space = false, split_words = false;
  std::unordered_map<std::string, int32_t> whole_words;  // that are tokens without merging ("ignore_merges")
  detail::Bpe bpe;
};

namespace detail {

Tokenizer::Model parse_tokenizer(std::string text);

// The tokenizer.json for a folder that has GPT-2's older files: vocab.json and merges.txt.
std::string convert_vocab_and_merges(const std::filesystem::path& folder);

enum class TokenizerKind { characters, bytes, bpe };
std::string tokenizer_json(TokenizerKind kind, const std::vector<std::string>& pieces,
                           const std::vector<Merge>& merges, bool end_of_text);

}  // namespace detail
}  // namespace ft
