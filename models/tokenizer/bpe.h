// Byte-pair encoding: a word starts as the tokens of its bytes or characters, and the neighbouring pair of
// the lowest rank is merged until none has a rank.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ft::detail {

struct Merge {
  int32_t left, right, result;
};

class Bpe {
 public:
  static constexpr int32_t kNone = -1;

  // What merging one word needs. Each thread keeps its own from word to word.
  struct Scratch {
    struct Symbol {
      int32_t id, previous, next;
    };
    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;
  };

  // The merges are in the order of their ranks.
  explicit Bpe(std::vector<Merge> merges = {});

  const std::vector<Merge>& merges() const { return merges_; }
  // Appends the tokens that merging leaves of the word's, in time linear in its length.
  void encode(std::span<const int32_t> word, Scratch& scratch, std::vector<int32_t>& ids) const;

 private:
  size_t slot_of(int32_t left, int32_t right) const;
  void merge(std::span<const int32_t> word, Scratch& scratch) const;
  void encode_long(std::span<const int32_t> word, Scratch& scratch, std::vector<int32_t>& ids) const;

  std::vector<Merge> merges_;
  std::vector<int32_t> ranks_;  // a hash table of pairs, with open addressing
};

// Up to `count` merges that shorten the text's words the most, one after another. Tokens 0 to 255 are the
// bytes, and `pieces` gets the bytes of every token.
std::vector<Merge> train_bpe(std::string_view text, int count, std::vector<std::string>& pieces);

}  // namespace ft::detail
