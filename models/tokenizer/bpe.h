// Byte-pair encoding: a word starts as bytes, and the neighbouring pair of the lowest rank is merged until
// none has a rank.
#pragma once

#include <array>
#include <cstdint>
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
    std::string known;
  };

  Bpe() = default;
  // The merges are in the order of their ranks. A byte may have no token.
  Bpe(const std::array<int32_t, 256>& byte_ids, std::vector<Merge> merges,
      const std::vector<std::string>& pieces);

  // Appends the word's tokens, in time linear in its length. Returns how many bytes had no token.
  size_t encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

 private:
  size_t slot_of(int32_t left, int32_t right) const;
  void merge(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

  std::array<int32_t, 256> byte_ids_{};
  std::vector<Merge> merges_;
  std::vector<int32_t> ranks_;   // a hash table of pairs, with open addressing
  std::vector<size_t> lengths_;  // of each token, in bytes
};

// Up to `count` merges that shorten the text's words the most, one after another. Tokens 0 to 255 are the
// bytes, and `pieces` gets the bytes of every token.
std::vector<Merge> train_bpe(std::string_view text, int count, std::vector<std::string>& pieces);

}  // namespace ft::detail
