// Works on each distinct word once, and for a merge visits only the words that have its pair.
#include <algorithm>
#include <optional>
#include <queue>
#include <utility>

#include "flashtape/core/error.h"
#include "flashtape/models/tokenizer/bpe.h"

namespace ft::detail {
namespace {

constexpr size_t kLongestWord = 192;  // longer ones count as several, so that a visit stays short

// The words lie one after another in one array: the two halves of a word's count, its size, and its tokens.
class Words {
 public:
  using Place = uint32_t;

  Place add(std::string_view bytes, int64_t count) {
    require(cells_.size() < UINT32_MAX - kLongestWord,
            "the text has too many different words to learn a BPE from");
    const auto place = static_cast<Place>(cells_.size());
    cells_.insert(cells_.end(), {static_cast<int32_t>(count >> 31), static_cast<int32_t>(count & INT32_MAX),
                                 static_cast<int32_t>(bytes.size())});
    for (const unsigned char byte : bytes) cells_.push_back(byte);
    return place;
  }
  int64_t count(Place word) const { return int64_t{cells_[word]} << 31 | cells_[word + 1]; }
  std::span<int32_t> ids(Place word) { return {&cells_[word + 3], static_cast<size_t>(cells_[word + 2])}; }
  void shorten(Place word, size_t size) { cells_[word + 2] = static_cast<int32_t>(size); }
  void prefetch(Place word) const {
    __builtin_prefetch(&cells_[word]), __builtin_prefetch(&cells_[word + 3] + 8);
  }

 private:
  std::vector<int32_t> cells_;
};

struct Uses {
  void add(Words::Place word, int64_t times) {
    count += times;
    if (words.empty() || words.back() != word) words.push_back(word);
  }

  int64_t count = 0;
  std::vector<Words::Place> words;  // that have had the pair
};

// What one merge does to the pairs on one side of it. They are indexed by the neighbouring token, so that a
// visit to a word needs no hash table.
struct Side {
  struct Change {
    int64_t lost = 0;  // by the pair of the neighbour and the old token
    Uses gained;       // by that of the neighbour and the new one
  };

  void replace(int32_t neighbour, Words::Place word, int64_t count) {
    Change& change = changes[neighbour];
    if (change.lost == 0) neighbours.push_back(neighbour);
    change.lost += count;
    change.gained.add(word, count);
  }

  std::vector<Change> changes;
  std::vector<int32_t> neighbours{};  // that have a change
};

class Pairs {
 public:
  Pairs(const WordCounts& counts, int vocab) : before_{std::vector<Side::Change>(vocab)}, after_(before_) {
    std::vector<Uses> of_bytes(1 << 16);
    counts.for_each([&](std::string_view whole, int64_t count) {
      for (size_t at = 0; at + 1 < whole.size(); at += kLongestWord) {
        const Words::Place word = words_.add(whole.substr(at, kLongestWord), count);
        const std::span<int32_t> ids = words_.ids(word);
        for (size_t i = 1; i < ids.size(); ++i) of_bytes[ids[i - 1] << 8 | ids[i]].add(word, count);
      }
    });
    for (int32_t pair = 0; pair < 1 << 16; ++pair) offer(pair >> 8, pair & 255, of_bytes[pair]);
  }

  // Merges the commonest pair, and of equals the lowest; none if no pair is there twice. The queue has each
  // pair at a count that it once had, which is never too low.
  std::optional<Merge> merge_best(int32_t result) {
    while (!queue_.empty()) {
      const auto [queued, inverted] = queue_.top();
      queue_.pop();
      const auto found = uses_.find(~inverted);
      if (found->second.count == queued) {
        const Merge merge{static_cast<int32_t>(~inverted >> 32), static_cast<int32_t>(~inverted), result};
        apply(merge, uses_.extract(found).mapped().words);
        return merge;
      }
      if (found->second.count >= 2) queue_.emplace(found->second.count, inverted);
    }
    return std::nullopt;
  }

 private:
  // A pair gets all of its uses at once, when the newer of its tokens is made.
  void offer(int32_t left, int32_t right, Uses& uses) {
    if (uses.count >= 2) {
      queue_.emplace(uses.count, ~pair_of(left, right));
      uses_.emplace(pair_of(left, right), uses);
    }
    uses.count = 0;
    uses.words.clear();
  }
  void reduce(int32_t left, int32_t right, int64_t by) {
    if (const auto found = uses_.find(pair_of(left, right)); found != uses_.end()) found->second.count -= by;
  }

  void apply(const Merge& m, const std::vector<Words::Place>& words) {
    constexpr size_t kAhead = 12;
    for (size_t w = 0; w < words.size(); ++w) {
      words_.prefetch(words[std::min(w + kAhead, words.size() - 1)]);
      const std::span<int32_t> ids = words_.ids(words[w]);
      const int64_t count = words_.count(words[w]);
      size_t size = 0;
      for (size_t i = 0; i < ids.size(); ++size) {
        if (ids[i] != m.left || i + 1 == ids.size() || ids[i + 1] != m.right) {
          ids[size] = ids[i++];
          continue;
        }
        if (size > 0) before_.replace(ids[size - 1], words[w], count);
        if (i += 2; i < ids.size()) after_.replace(ids[i], words[w], count);
        ids[size] = m.result;
      }
      words_.shorten(words[w], size);
    }
    // This side comes first: where the pair stands twice in a row, the other side takes back one of its
    // gains.
    for (const int32_t next : std::exchange(after_.neighbours, {})) {
      reduce(m.right, next, std::exchange(after_.changes[next].lost, 0));
      offer(m.result, next, after_.changes[next].gained);
    }
    for (const int32_t previous : std::exchange(before_.neighbours, {})) {
      reduce(previous, m.left, std::exchange(before_.changes[previous].lost, 0));
      offer(previous, m.result, before_.changes[previous].gained);
    }
  }

  Words words_;
  Side before_, after_;
  std::unordered_map<uint64_t, Uses> uses_;
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;  // counts, and pairs with their bits inverted
};

}  // namespace

std::vector<Merge> train_bpe(const WordCounts& words, int count) {
  Pairs pairs(words, 256 + count);
  std::vector<Merge> merges;
  for (int32_t id = 256; id < 256 + count; ++id) {
    const std::optional<Merge> merge = pairs.merge_best(id);
    if (!merge) break;
    merges.push_back(*merge);
  }
  return merges;
}

std::vector<std::string> pieces_of(const std::vector<Merge>& merges) {
  std::vector<std::string> pieces;
  pieces.reserve(256 + merges.size());
  for (int byte = 0; byte < 256; ++byte) pieces.emplace_back(1, static_cast<char>(byte));
  for (const Merge& merge : merges) pieces.push_back(pieces[merge.left] + pieces[merge.right]);
  return pieces;
}

}  // namespace ft::detail
