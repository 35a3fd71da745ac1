// What a tokenizer.json says, in the form that encoding needs.
#pragma once

#include <array>
#include <bitset>
#include <unordered_map>

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/example.h"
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
    // Whether it takes the white space before it, and after it; and whether it counts only apart from words.
    bool lstrip = false, rstrip = false, single_word = false;
  };
  struct AddedTokens {
    const std::vector<AddedToken>& starting_with(char byte) const {
      return by_first_byte[static_cast<unsigned char>(byte)];
    }
    // The first place from `at` on where one may start. Most often all start with "<", and the library finds
    // that.
    size_t next_start(std::string_view text, size_t at) const {
      return first_bytes.empty() ? text.size() : first_bytes.size() == 1 ? text.find(first_bytes[0], at) : at;
    }

    std::array<std::vector<AddedToken>, 256> by_first_byte;  // the longest first
    std::string first_bytes;
  };
  // Which of the stretches between added tokens get a space before them, if they have none.
  enum class Prefix : uint8_t { never, first, always };

  std::string json;
  // For each id: the bytes that it stands for, and how tokenizer.json writes it.
  std::vector<std::string> pieces, spellings;
  std::vector<Kind> kinds;
  int size_before_added = 0;
  std::optional<int32_t> start_token, end_of_text;
  std::optional<int32_t> appended_token;               // that the post-processor puts after a text
  std::unordered_map<std::string, int32_t> added_ids;  // by their texts
  uint64_t serial = 0;                                 // No other tokenizer of the process has the same.

  // Encoding goes through the rest in this order.
  AddedTokens added_before_normalizer;
  AddedTokens added_to_markup;  // instead of those in encode_parts: they, and every special token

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

// The tokenizer.json that amounts to a folder's tokenizer as transformers loads it.
std::string tokenizer_json_of_folder(const std::filesystem::path& folder);
// Whether transformers would change the tokenizer's stages if it loaded it with this tokenizer_config.json.
bool config_changes_stages(const Tokenizer& tokenizer, const Json& config);

// A piece of the text that encode_parts encodes. Only markup can spell a control token.
struct TextPart {
  size_t end;  // It starts where the last one ended.
  bool is_markup, is_scored;
};
// A token is scored if it overlaps a scored part.
enum class Seam : bool {
  overlap,
  // So is a token before that, if it would be another without the scored part. Runs of format version 2 do
  // this.
  changed_tokens,
};
// Encodes a text with no start token. Control tokens are the special ones, and `more_controls`.
TokenExample encode_parts(const Tokenizer& tokenizer, std::string_view text,
                          const std::vector<TextPart>& parts, const std::vector<int32_t>& more_controls = {},
                          Seam seam = Seam::overlap);

// An entry of its "added_tokens".
Json special_token_json(int64_t id, std::string_view text);

enum class TokenizerKind { characters, bytes, bpe };
std::string tokenizer_json(TokenizerKind kind, const std::vector<std::string>& pieces,
                           const std::vector<Merge>& merges, bool end_of_text);

}  // namespace detail
}  // namespace ft
