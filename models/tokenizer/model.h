// What a tokenizer.json says, in the form that encoding needs.
#pragma once

#include <array>
#include <bitset>
#include <unordered_map>

#include "flashtape/core/files/json.h"
#include "flashtape/models/tokenizer/bpe.h"
#include "flashtape/models/tokenizer/tokenizer.h"
#include "flashtape/models/tokenizer/words.h"

namespace ft {

namespace detail {
// SentencePiece's tokenizers write a space as this character, U+2581.
constexpr std::string_view kSpaceMark = "\u2581";
}  // namespace detail

struct Tokenizer::Model {
  enum class Kind : uint8_t { ordinary, byte, added, special };  // the last two are cut out of the text
  struct AddedToken {
    std::string text;
    int32_t id;
  };
  // By their first byte, and the longest first.
  using AddedTokens = std::array<std::vector<AddedToken>, 256>;
  // Which of the stretches between added tokens get a space before them, if they have none.
  enum class Prefix : uint8_t { never, first, always };

  std::string json;
  // For each id: the bytes that it stands for, and how tokenizer.json writes it.
  std::vector<std::string> pieces, spellings;
  std::vector<Kind> kinds;
  int size_before_added = 0;
  std::optional<int32_t> start_token, end_of_text;

  // Encoding goes through the rest in this order.
  AddedTokens added_before_normalizer;
  AddedTokens special;  // instead of those, in the markup of encode_parts

  bool nfc = false, prepends_mark = false, marks_spaces = false;  // the normalizer
  AddedTokens added_after_normalizer;

  std::optional<detail::WordFinder::Pattern> digits, words;
  Prefix prefix = Prefix::never;
  bool byte_level = false, metaspace = false;
  // Without byte_level, a space mark starts a new word, unless it follows one of these bytes.
  std::bitset<256> joins_mark;

  std::unordered_map<std::string, int32_t> whole_words;  // that are tokens without merging ("ignore_merges")
  std::unordered_map<char32_t, int32_t> characters;      // without byte_level
  std::array<int32_t, 256> byte_ids{};                   // with it, or for the characters that have no token
  detail::Bpe bpe;

  bool spells_space_as_mark() const { return marks_spaces || metaspace; }
  bool has_normalizer() const { return nfc || prepends_mark || marks_spaces; }
  std::string normalized(std::string_view text) const;
};

namespace detail {

// Bytes as a byte-level vocabulary writes them.
std::string spell(std::string_view bytes);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Reads the normalizer, the pre-tokenizer and the post-processor of a tokenizer.json.
void read_stages(const Json& json, Tokenizer::Model& model);
Tokenizer::Model parse_tokenizer(std::string text);

// The tokenizer.json for a folder that has GPT-2's older files: vocab.json and merges.txt.
std::string convert_vocab_and_merges(const std::filesystem::path& folder);

// An entry of its "added_tokens".
Json special_token_json(int64_t id, std::string_view text);

enum class TokenizerKind { characters, bytes, bpe };
std::string tokenizer_json(TokenizerKind kind, const std::vector<std::string>& pieces,
                           const std::vector<Merge>& merges, bool end_of_text);

}  // namespace detail
}  // namespace ft
