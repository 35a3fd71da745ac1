#include "flashtape/models/tokenizer/word_counts.h"

#include "flashtape/core/files/utf8.h"
#include "flashtape/core/kernel.h"
#include "flashtape/models/tokenizer/words.h"

namespace ft::detail {

inline void WordCounts::Table::add(const ShortWord& word, uint64_t hash, int64_t count) {
  size_t slot = slot_of(hash);
  for (; entries[slot].count > 0; slot = (slot + 1) & (entries.size() - 1)) {
    if (entries[slot].word == word) return void(entries[slot].count += count);
  }
  entries[slot] = {word, count};
  if (2 * ++used > entries.size()) resize(2 * entries.size());
}

void WordCounts::Table::resize(size_t size) {
  used = 0;
  shift = 64 - std::countr_zero(size);
  for (const Entry& entry : std::exchange(entries, std::vector<Entry>(size))) {
    if (entry.count > 0) add(entry.word, entry.word.hash(), entry.count);
  }
}

void WordCounts::add(const std::vector<std::string_view>& documents) {
  struct Stretch {
    std::string_view text;
  };
  std::vector<Stretch> stretches;
  stretches.reserve(documents.size());
  for (const std::string_view document : documents) stretches.push_back({document});
  const auto jobs = cut_into_jobs(
      stretches, [](std::string_view text, size_t at) { return follows_a_word(text, at, true); });
  of_threads_.resize(std::max<size_t>(of_threads_.size(), thread_count()));
  parallel_tasks(std::ssize(jobs), [&](int64_t job, int thread) {
    Shards& shards = of_threads_[thread];
    const auto shard_of = [&](uint64_t hash) -> Table& { return shards[hash >> (64 - kShardBits)]; };
    WordQueue queue([&](const ShortWord& word, uint64_t hash) { shard_of(hash).add(word, hash, 1); });
    WordFinder finder(WordFinder::Pattern::gpt2);
    for (const Stretch& stretch : jobs[job]) {
      require_utf8(stretch.text);
      finder.for_each(stretch.text, [&](std::string_view word) {
        if (word.size() > ShortWord::kMostBytes)
          return void(
              ++shards[std::hash<std::string_view>()(word) % shards.size()].long_words[std::string(word)]);
        const ShortWord key(word, stretch.text.data() + stretch.text.size());
        const uint64_t hash = key.hash();
        queue.push(key, hash, &shard_of(hash).entries[shard_of(hash).slot_of(hash)]);
      });
    }
    queue.finish();
  });
  // Threads meet the same words, so left apart, their tables would hold each many times.
  size_t apart = 0;
  for (const Shards& shards : std::span(of_threads_).subspan(1))
    apart += shards[0].used + shards[0].long_words.size();
  if (apart << kShardBits > kMostWordsApart) gather();
}

// Leaves all counts in the first thread's tables.
void WordCounts::gather() const {
  parallel_tasks(std::ssize(of_threads_[0]), [&](int64_t shard, int /*thread*/) {
    Table& all = of_threads_[0][shard];
    for (Shards& shards : std::span(of_threads_).subspan(1)) {
      const Table own = std::exchange(shards[shard], {});
      // Words come in the order of their hashes, and would crowd one end of a table that is nearly full.
      if (const size_t size = std::bit_ceil(2 * (all.used + own.used)); size > all.entries.size())
        all.resize(size);
      for (const auto& [word, count] : own.entries) {
        if (count > 0) all.add(word, word.hash(), count);
      }
      for (const auto& [word, count] : own.long_words) all.long_words[word] += count;
    }
  });
}

void WordCounts::for_each(const std::function<void(std::string_view, int64_t)>& f) const {
  gather();
  for (const Table& table : of_threads_[0]) {
    for (const auto& [word, count] : table.entries) {
      if (count > 0) f(word.text(), count);
    }
    for (const auto& [word, count] : table.long_words) f(word, count);
  }
}

}  // namespace ft::detail
