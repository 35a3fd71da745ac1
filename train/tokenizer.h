#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace ft {

class Tokenizer {
 public:
  // 256 tokens, one for each byte. It encodes any text.
  static Tokenizer bytes();
  // One token for each Unicode character in the UTF-8 `text`, in the order of their code points.
  static Tokenizer characters(std::string_view text);

  int size() const { return static_cast<int>(pieces_.size()); }
  // Throws an error that names the first character that has no token.
  std::vector<int32_t> encode(std::string_view text) const;
  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(const std::vector<int32_t>& ids) const;
  // The bytes of one token.
  const std::string& piece(int32_t id) const;

  // As JSON, for a saved model.
  std::string serialize() const;
  static Tokenizer deserialize(std::string_view json);

 private:
  Tokenizer() = default;

  std::vector<std::string> pieces_;
  std::unordered_map<char32_t, int32_t> id_of_character_;  // empty in the byte tokenizer
};

// Decodes tokens as they come, holding back the bytes of a character until it is complete.
class StreamDecoder {
 public:
  explicit StreamDecoder(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  std::string add(int32_t id);
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  std::string pending_;
};

}  // namespace ft
