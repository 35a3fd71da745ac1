// Byte-pair encoding: a word starts as the tokens of its bytes or characters, and the neighbouring pair of
// the lowest rank is merged until none has a rank.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flashtape/models/tokenizer/word_counts.h"

namespace ft::detail {

struct Merge {
  int32_t left, right, result;
};

inline uint64_t pair_of(int32_t left, int32_t right) { return uint64_t(left) << 32 | uint64_t(right); }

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
  struct Slot {
    uint64_t pair = 0;
    uint32_t rank = UINT32_MAX;  // if the slot is empty
    int32_t result = kNone;
  };

  size_t slot_of(int32_t left, int32_t right) const;
  void encode_short(std::span<const int32_t> word, std::vector<int32_t>& ids) const;
  void merge(std::span<const int32_t> word, Scratch& scratch) const;
  void encode_long(std::span<const int32_t> word, Scratch& scratch, std::vector<int32_t>& ids) const;

  std::vector<Merge> merges_;
  std::vector<Slot> slots_;  // a hash table of pairs, with open addressing
};

// Up to `count` merges that shorten the words the most, one after another. Tokens 0 to 255 are the bytes.
std::vector<Merge> train_bpe(const WordCounts& words, int count);
// The bytes of every token of such merges.
std::vector<std::string> pieces_of(const std::vector<Merge>& merges);

}  // namespace ft::detail
