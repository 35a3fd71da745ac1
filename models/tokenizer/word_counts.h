// How often each of a text's words occurs, by GPT-2's pattern.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace ft::detail {

// A word of up to 15 bytes, and in the last byte its size. Nearly all words are that short, and these compare
// and hash in a few instructions.
struct ShortWord {
  static constexpr size_t kMostBytes = 15;
  static_assert(std::endian::native == std::endian::little);

  ShortWord() = default;
  // The word lies in a text that ends at `end`.
  ShortWord(std::string_view word, const char* end) {
    static constexpr std::string_view kMasks{
        "\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF"
        "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
        32};
    std::array<uint64_t, 2> mask{};
    std::memcpy(mask.data(), &kMasks[16 - word.size()], 16);
    end - word.data() >= 16 ? std::memcpy(bits.data(), word.data(), 16)
                            : std::memcpy(bits.data(), word.data(), word.size());
    bits = {bits[0] & mask[0], (bits[1] & mask[1]) | word.size() << 56};
  }

  std::string_view text() const { return {reinterpret_cast<const char*>(bits.data()), bits[1] >> 56}; }
  // Its high bits are the well mixed ones.
  uint64_t hash() const {
    const uint64_t mixed = (bits[0] ^ std::rotl(bits[1] * 0xD6E8FEB86659FD93, 32)) * 0x9E3779B97F4A7C15;
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9;
  }
  bool operator==(const ShortWord& other) const {
    return bits[0] == other.bits[0] && bits[1] == other.bits[1];
  }

  std::array<uint64_t, 2> bits{};
};

// Tables of words are larger than the processor's cache. So words wait here for a while after their entries
// have been asked for, and the loads overlap.
template <class Use>
class WordQueue {
 public:
  explicit WordQueue(const Use& use) : use_(use) {}

  void push(const ShortWord& word, uint64_t hash, const void* entry) {
    __builtin_prefetch(entry);
    if (end_ - begin_ == waiting_.size()) pop();
    waiting_[end_++ % waiting_.size()] = {word, hash};
  }
  void finish() {
    while (begin_ < end_) pop();
  }

 private:
  void pop() { std::apply(use_, waiting_[begin_++ % waiting_.size()]); }

  Use use_;  // takes a word and its hash
  std::array<std::pair<ShortWord, uint64_t>, 16> waiting_{};
  size_t begin_ = 0, end_ = 0;
};

class WordCounts {
 public:
  // Counts on all threads. Throws unless the documents are UTF-8.
  void add(const std::vector<std::string_view>& documents);
  // Calls f(word, count) once for each word, in no fixed order.
  void for_each(const std::function<void(std::string_view, int64_t)>& f) const;

 private:
  // Each thread counts on its own, in one table for each shard of the words. So the shards can then be added
  // up side by side.
  static constexpr int kShardBits = 4;
  static constexpr size_t kMostWordsApart = 2 << 20;
  struct Table {
    struct Entry {
      ShortWord word;
      int64_t count = 0;
    };
    size_t slot_of(uint64_t hash) const { return hash << kShardBits >> shift; }
    void add(const ShortWord& word, uint64_t hash, int64_t count);
    void resize(size_t size);

    std::vector<Entry> entries = std::vector<Entry>(16);  // with open addressing
    size_t used = 0, shift = 60;
    std::unordered_map<std::string, int64_t> long_words;
  };
  using Shards = std::array<Table, 1 << kShardBits>;

  void gather() const;

  mutable std::vector<Shards> of_threads_ = std::vector<Shards>(1);
};

}  // namespace ft::detail
