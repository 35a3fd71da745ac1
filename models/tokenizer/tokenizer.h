#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ft {

// The token that separates documents, in the tokenizers that have it.
constexpr std::string_view kEndOfText = "<|endoftext|>";

// Every tokenizer is one tokenizer.json of Hugging Face's, so that all of them travel alike. Copies are
// cheap.
class Tokenizer {
 public:
  // One token for each byte. It encodes any text.
  static Tokenizer bytes(bool end_of_text = false);
  // One token for each Unicode character in the UTF-8 `text`, in the order of their code points.
  static Tokenizer characters(std::string_view text, bool end_of_text = false);
  // Byte-level BPE as in GPT-2, trained on `text`. `size` counts the 256 bytes and the end of text, and is
  // not reached if the text runs out of pairs that it has twice.
  static Tokenizer bpe(std::string_view text, int size);

  // GPT-2's and SmolLM2's kind, and ours. What would not give the ids that Hugging Face does is refused by
  // name.
  static Tokenizer from_json(std::string json);
  // A tokenizer.json, or a folder that has one, or that has GPT-2's vocab.json and merges.txt.
  static Tokenizer load(const std::filesystem::path& path);
  const std::string& json() const;

  // Whether every id stands for the same bytes in both.
  bool agrees_with(const Tokenizer& other) const;
  int size() const;
  std::optional<int32_t> end_of_text() const;

  // A character that a character tokenizer lacks is an error that names it. Bytes that a byte-level one lacks
  // are left out, as Hugging Face does, and added to `dropped`. Long texts use every thread.
  std::vector<int32_t> encode(std::string_view text, int64_t* dropped = nullptr) const;
  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(const std::vector<int32_t>& ids) const;
  // The bytes of one token.
  const std::string& piece(int32_t id) const;
  // How many bytes of text each token stands for. The end-of-text token stands for none.
  std::vector<int> byte_counts() const;

  struct Model;  // not part of the stable interface

 private:
  explicit Tokenizer(std::shared_ptr<const Model> model) : model_(std::move(model)) {}

  std::shared_ptr<const Model> model_;
};

// Decodes tokens as they come, holding back the bytes of a character until it is complete.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  std::string add(int32_t id);
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string pending_;
};

}  // namespace ft
