// Tokenizer, which converts between text and token ids, and StreamDecoder, which decodes one token at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ft {
namespace detail {
class WordCounts;
}

// The token that separates documents, in the tokenizers that have it.
constexpr std::string_view kEndOfText = "<|endoftext|>";

// Every kind of tokenizer is represented as a Hugging Face tokenizer.json, so all are saved and exported in
// the same way. Copies are cheap.
class Tokenizer {
 public:
  // Has one token for each byte, so it can encode any text. Here and in characters(), `end_of_text` adds the
  // token kEndOfText.
  static Tokenizer bytes(bool end_of_text = false);
  // Has one token for each Unicode character in the UTF-8 `text`, in the order of their code points.
  static Tokenizer characters(std::string_view text, bool end_of_text = false);
  // Trains a byte-level BPE, as in GPT-2, on `text`. The vocabulary's `size` includes the 256 bytes and the
  // end-of-text token. The result is smaller if the text runs out of pairs that occur at least twice.
  static Tokenizer bpe(std::string_view text, int size);

  // Accepts byte-level BPE, as in GPT-2, Llama 3 and Qwen, or character-level BPE, as in Llama 2 and Gemma.
  // Throws, naming the setting, if Flashtape would not give the same ids as Hugging Face.
  static Tokenizer from_json(std::string json);
  // Loads a tokenizer.json, a folder that has one, or a folder that has GPT-2's vocab.json and merges.txt. In
  // a folder, tokenizer_config.json and the lists of added tokens count as they do for transformers.
  static Tokenizer load(const std::filesystem::path& path);
  const std::string& json() const;
  // Returns a copy that also has these special tokens. Those that are new get the next free ids.
  Tokenizer with_special_tokens(const std::vector<std::string>& texts) const;

  // Whether every id stands for the same bytes in both tokenizers.
  bool agrees_with(const Tokenizer& other) const;
  int size() const;
  // Whether a model with `vocab` embedding rows has a row for each token. Added tokens at the end need none,
  // because Gemma 3's tokenizer has an image token that its text models lack.
  bool fits(int vocab) const;
  // The token that the tokenizer puts before a text, and the one that ends a document, if it has them.
  std::optional<int32_t> start_token() const;
  std::optional<int32_t> end_of_text() const;
  // The added token with this text, such as "<|im_end|>".
  std::optional<int32_t> added_token(std::string_view text) const;
  bool is_special(int32_t id) const;
  // Whether encoding puts a space before a text.
  bool adds_space() const;

  // Returns the start token, if there is one, and then the text's ids. A character tokenizer throws on an
  // unknown character, and names it. A byte-level one drops unknown bytes, as Hugging Face does, and adds
  // their number to `*dropped`. Long texts are encoded on all threads.
  std::vector<int32_t> encode(std::string_view text, int64_t* dropped = nullptr) const;
  // Encodes each document as encode() does, with the end-of-text token between them. An empty document gets
  // no start token. If the tokenizer appends a token to every text, that ends each document instead.
  std::vector<int32_t> encode_documents(const std::vector<std::string_view>& documents,
                                        int64_t* dropped = nullptr) const;
  // The result is always valid UTF-8: bytes that form no character become U+FFFD.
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

// Learns a tokenizer from a text that comes in pieces, such as a corpus that does not fit in memory. No word
// reaches from one piece into the next.
class TokenizerTrainer {
 public:
  TokenizerTrainer();

  void add(std::string_view text);  // on all threads
  int64_t bytes() const { return bytes_; }
  // These are as in Tokenizer.
  Tokenizer characters(bool end_of_text = false) const;
  Tokenizer bpe(int size) const;

 private:
  std::shared_ptr<detail::WordCounts> words_;
  int64_t bytes_ = 0;
  bool has_end_of_text_ = false;
};

// Decodes tokens as they are generated, and holds back the bytes of a character until it is complete. The
// text ends before the first match of a stop string, so text that may be the start of one is held back too.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, std::vector<std::string> stop_strings = {});

  // add() returns the text that this token makes ready to show, and finish() returns what is still held back.
  std::string add(int32_t id);
  std::string finish();
  bool stopped() const { return stopped_; }  // whether a stop string has matched

 private:
  std::string take_whole_characters();
  std::string release_text();

  Tokenizer tokenizer_;
  std::vector<std::string> stop_strings_;
  std::string pending_, held_text_;
  bool stopped_ = false;
};

}  // namespace ft
