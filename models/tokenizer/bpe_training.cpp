// Counts each distinct word once, and after a merge recounts only the words that had its pair.
#include <algorithm>
#include <queue>
#include <unordered_map>
#include <utility>

#include "flashtape/models/tokenizer/bpe.h"
#include "flashtape/models/tokenizer/tokenizer.h"
#include "flashtape/models/tokenizer/words.h"

namespace ft::detail {
namespace {

constexpr size_t kLongestWord = 192;  // longer ones count as several, so that a recount stays short

using Pair = uint64_t;
Pair pair_of(int32_t left, int32_t right) { return uint64_t(left) << 32 | uint64_t(right); }

struct Word {
  std::vector<int32_t> ids;
  int64_t count;
};

std::vector<Word> count_words(std::string_view text) {
  std::unordered_map<std::string_view, size_t> index;
  std::vector<Word> words;
  const auto add = [&](std::string_view word) {
    for (size_t at = 0; at < word.size(); at += kLongestWord) {
      const std::string_view part = word.substr(at, kLongestWord);
      const auto [place, is_new] = index.try_emplace(part, words.size());
      const auto* bytes = reinterpret_cast<const unsigned char*>(part.data());
      if (is_new) words.push_back({{bytes, bytes + part.size()}, 0});
      ++words[place->second].count;
    }
  };
  WordFinder finder(WordFinder::Pattern::gpt2);
  for (size_t at = 0, end = 0; at < text.size(); at = end + kEndOfText.size()) {
    end = std::min(text.size(), text.find(kEndOfText, at));
    finder.for_each(text.substr(at, end - at), add);
  }
  return words;
}

class Pairs {
 public:
  explicit Pairs(std::vector<Word> words) : words_(std::move(words)) {
    for (uint32_t w = 0; w < words_.size(); ++w) {
      for (size_t i = 1; i < words_[w].ids.size(); ++i) add(words_[w].ids[i - 1], words_[w].ids[i], w);
    }
  }

  // The commonest pair, and of equals the lowest; none if no pair is there twice. The queue has each pair at
  // a count that it once had, which is never too low.
  std::optional<Pair> take_best() {
    for (const Pair pair : std::exchange(fresh_, {})) queue_.emplace(uses_[pair].count, ~pair);
    while (!queue_.empty() && queue_.top().first >= 2) {
      const int64_t queued = queue_.top().first;
      const Pair pair = ~queue_.top().second;
      queue_.pop();
      if (queued == uses_[pair].count) return pair;
      queue_.emplace(uses_[pair].count, ~pair);
    }
    return std::nullopt;
  }

  void apply(const Merge& m) {
    for (const uint32_t w : std::exchange(uses_[pair_of(m.left, m.right)].words, {})) {
      std::vector<int32_t>& ids = words_[w].ids;
      size_t size = 0;
      for (size_t i = 0; i < ids.size(); ++size) {
        if (ids[i] != m.left || i + 1 == ids.size() || ids[i + 1] != m.right) {
          ids[size] = ids[i++];
          continue;
        }
        remove(m.left, m.right, w);
        if (size > 0) remove(ids[size - 1], m.left, w), add(ids[size - 1], m.result, w);
        if (i += 2; i < ids.size()) remove(m.right, ids[i], w), add(m.result, ids[i], w);
        ids[size] = m.result;
      }
      ids.resize(size);
    }
  }

 private:
  struct Uses {
    int64_t count = 0;
    std::vector<uint32_t> words;  // that have had the pair
  };

  void add(int32_t left, int32_t right, uint32_t w) {
    Uses& uses = uses_[pair_of(left, right)];
    uses.count += words_[w].count;
    if (uses.words.empty()) fresh_.push_back(pair_of(left, right));
    if (uses.words.empty() || uses.words.back() != w) uses.words.push_back(w);
  }
  void remove(int32_t left, int32_t right, uint32_t w) {
    uses_[pair_of(left, right)].count -= words_[w].count;
  }

  std::vector<Word> words_;
  std::unordered_map<Pair, Uses> uses_;
  std::vector<Pair> fresh_;  // since the queue was last read; the counts of all others can only fall
  std::priority_queue<std::pair<int64_t, Pair>> queue_;
};

}  // namespace

std::vector<Merge> train_bpe(std::string_view text, int count, std::vector<std::string>& pieces) {
  for (int byte = 0; byte < 256; ++byte) pieces.emplace_back(1, static_cast<char>(byte));
  Pairs pairs(count_words(text));
  std::vector<Merge> merges;
  while (std::ssize(merges) < count) {
    const std::optional<Pair> best = pairs.take_best();
    if (!best) break;
    const Merge merge{static_cast<int32_t>(*best >> 32), static_cast<int32_t>(*best),
                      static_cast<int32_t>(pieces.size())};
    pieces.push_back(pieces[merge.left] + pieces[merge.right]);
    merges.push_back(merge);
    pairs.apply(merge);
  }
  return merges;
}

}  // namespace ft::detail
