#include "flashtape/train/tokenizer.h"

#include <iomanip>

#include "flashtape/models/json.h"
#include "flashtape/train/utf8.h"

namespace ft {
namespace {

using detail::Decoded;

constexpr const char* kReplacement = "\uFFFD";

// Calls f(code point, its bytes) for each character.
template <class F>
void for_each_character(std::string_view text, const F& f) {
  for (size_t at = 0; at < text.size();) {
    const Decoded next = detail::decode_utf8(text.substr(at));
    require(next.status == Decoded::ok, "the text is not UTF-8: it has an invalid byte at offset ", at);
    f(next.code, text.substr(at, next.bytes));
    at += next.bytes;
  }
}

}  // namespace

Tokenizer Tokenizer::bytes() {
  Tokenizer result;
  for (int byte = 0; byte < 256; ++byte) result.pieces_.emplace_back(1, static_cast<char>(byte));
  return result;
}

Tokenizer Tokenizer::characters(std::string_view text) {
  require(!text.empty(), "the text is empty");
  std::vector<bool> present(0x110000);
  for_each_character(text, [&](char32_t code, std::string_view) { present[code] = true; });
  Tokenizer result;
  for (char32_t code = 0; code < present.size(); ++code) {
    if (!present[code]) continue;
    result.id_of_character_[code] = result.size();
    detail::append_utf8(result.pieces_.emplace_back(), code);
  }
  return result;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  ids.reserve(text.size());
  if (id_of_character_.empty()) {
    for (const char byte : text) ids.push_back(static_cast<unsigned char>(byte));
    return ids;
  }
  for_each_character(text, [&](char32_t code, std::string_view character) {
    const auto found = id_of_character_.find(code);
    if (found == id_of_character_.end()) {
      fail("the character '", code < 0x20 ? " " : character, "' (U+", std::hex, std::uppercase,
           std::setfill('0'), std::setw(4), static_cast<uint32_t>(code),
           ") is not in the vocabulary: the training text never had it");
    }
    ids.push_back(found->second);
  });
  return ids;
}

const std::string& Tokenizer::piece(int32_t id) const {
  require(0 <= id && id < size(), "token ", id, " is outside the vocabulary of ", size());
  return pieces_[id];
}

std::string Tokenizer::decode(const std::vector<int32_t>& ids) const {
  StreamDecoder decoder(*this);
  std::string text;
  for (const int32_t id : ids) text += decoder.add(id);
  return text + decoder.finish();
}

std::string Tokenizer::serialize() const {
  if (id_of_character_.empty()) return detail::Json{{"kind", "byte"}}.dump();
  std::string characters;
  for (const std::string& piece : pieces_) characters += piece;
  return detail::Json{{"kind", "char"}, {"characters", characters}}.dump();
}

Tokenizer Tokenizer::deserialize(std::string_view json) {
  return detail::explaining("the tokenizer is damaged", [&] {
    const detail::Json fields = detail::parse_json(json);
    if (fields.at("kind") == "byte") return bytes();
    require(fields.at("kind") == "char", "its kind, ", fields.at("kind"), ", is unknown");
    return characters(fields.at("characters").get<std::string>());
  });
}

std::string StreamDecoder::add(int32_t id) {
  pending_ += tokenizer_->piece(id);
  std::string text;
  while (!pending_.empty()) {
    const Decoded next = detail::decode_utf8(pending_);
    if (next.status == Decoded::cut_short) break;
    text += next.status == Decoded::ok ? pending_.substr(0, next.bytes) : kReplacement;
    pending_.erase(0, next.bytes);
  }
  return text;
}

std::string StreamDecoder::finish() { return std::exchange(pending_, "").empty() ? "" : kReplacement; }

}  // namespace ft
