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

  // Byte-level BPE, as in GPT-2, Llama 3 and Qwen, or BPE of characters, as in Llama 2 and Gemma. What would
  // not give the ids that Hugging Face does is refused by name.
  static Tokenizer from_json(std::string json);
  // A tokenizer.json, or a folder that has one, or that has GPT-2's vocab.json and merges.txt.
  static Tokenizer load(const std::filesystem::path& path);
  const std::string& json() const;
  // With these special tokens too. Those that it lacks get the next ids.
  Tokenizer with_special_tokens(const std::vector<std::string>& texts) const;

  // Whether every id stands for the same bytes in both.
  bool agrees_with(const Tokenizer& other) const;
  int size() const;
  // Whether a model with this vocabulary has a row for each token. Added tokens at the end need none: Gemma
  // 3's tokenizer has one for images that its text models lack.
  bool fits(int vocab) const;
  // The token that the tokenizer puts before a text, and the one that ends a document, if it has them.
  std::optional<int32_t> start_token() const;
  std::optional<int32_t> end_of_text() const;
  // The added token with this text, such as "<|im_end|>".
  std::optional<int32_t> added_token(std::string_view text) const;
  bool is_special(int32_t id) const;
  // Whether encoding puts a space before a text.
  bool adds_space() const;

  // The start token, if there is one, and then the text's. A character that a character tokenizer lacks is an
  // error that names it. Bytes that a byte-level one lacks are left out, as Hugging Face does, and added to
  // `dropped`. Long texts use every thread.
  std::vector<int32_t> encode(std::string_view text, int64_t* dropped = nullptr) const;
  // Each document as encode() gives it, with the end-of-text token between them. Empty ones have no start
  // token.
  std::vector<int32_t> encode_documents(const std::vector<std::string_view>& documents,
                                        int64_t* dropped = nullptr) const;
  // The parts as one text, with no start token. Special tokens count only in markup, so a user's text cannot
  // pose as one.
  struct Part {
    std::string text;
    bool is_markup = false;
  };
  std::vector<int32_t> encode_parts(const std::vector<Part>& parts) const;
  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(const std::vector<int32_t>& ids) const;
  // The bytes of one token.
  const std::string& piece(int32_t id) const;
  // How many bytes of text each token stands for. The start and end-of-text tokens stand for none.
  std::vector<int> byte_counts() const;

  // These two are not part of the stable interface.
  struct Model;
  const Model& model() const { return *model_; }

 private:
  explicit Tokenizer(std::shared_ptr<const Model> model) : model_(std::move(model)) {}

  std::shared_ptr<const Model> model_;
};

// Decodes tokens as they come, holding back the bytes of a character until it is complete. The text ends
// before the first of the `stop_strings`, so what may be the start of one is held back too.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, std::vector<std::string> stop_strings = {});

  std::string add(int32_t id);
  std::string finish();
  bool stopped() const { return stopped_; }

 private:
  std::string take_whole_characters();
  std::string release_text();

  Tokenizer tokenizer_;
  std::vector<std::string> stop_strings_;
  std::string pending_, held_text_;
  bool stopped_ = false;
};

}  // namespace ft
