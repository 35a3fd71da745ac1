#include "flashtape/models/tokenizer/bpe.h"

#include <algorithm>
#include <bit>

namespace ft::detail {

constexpr size_t kMergeWindow = 1024;

Bpe::Bpe(std::vector<Merge> merges)
    : merges_(std::move(merges)), ranks_(std::bit_ceil(4 * merges_.size() + 1), kNone) {
  for (int32_t rank = 0; const Merge& m : merges_) ranks_[slot_of(m.left, m.right)] = rank++;
}

// The pair's slot, or the empty one where it would be.
size_t Bpe::slot_of(int32_t left, int32_t right) const {
  for (size_t slot = (uint64_t(left) << 32 | uint64_t(right)) * 0x9E3779B97F4A7C15 >> 36;; ++slot) {
    slot &= ranks_.size() - 1;
    if (ranks_[slot] == kNone) return slot;
    if (const Merge& m = merges_[ranks_[slot]]; m.left == left && m.right == right) return slot;
  }
}

// The symbols are a linked list, and a heap holds (rank, position) of each pair that was ever there.
void Bpe::merge(std::span<const int32_t> word, Scratch& scratch) const {
  auto& symbols = scratch.symbols;
  auto& queue = scratch.queue;
  const auto size = static_cast<int32_t>(word.size());
  symbols.resize(size);
  for (int32_t i = 0; i < size; ++i) symbols[i] = {word[i], i - 1, i + 1};
  const auto offer = [&](int32_t at) {
    if (at < 0 || symbols[at].next == size) return;
    const int32_t rank = ranks_[slot_of(symbols[at].id, symbols[symbols[at].next].id)];
    if (rank == kNone) return;
    queue.push_back(uint64_t(rank) << 32 | uint64_t(at));
    std::ranges::push_heap(queue, std::greater());
  };
  for (int32_t at = 0; at < size; ++at) offer(at);
  while (!queue.empty()) {
    const Merge& m = merges_[queue.front() >> 32];
    const auto at = static_cast<int32_t>(queue.front());
    std::ranges::pop_heap(queue, std::greater());
    queue.pop_back();
    auto& left = symbols[at];
    if (left.id != m.left || left.next == size || symbols[left.next].id != m.right) continue;
    symbols[left.next].id = kNone;
    left = {m.result, left.previous, symbols[left.next].next};
    if (left.next < size) symbols[left.next].previous = at;
    offer(left.previous);
    offer(at);
  }
}

void Bpe::encode(std::span<const int32_t> word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (merges_.empty()) return void(ids.insert(ids.end(), word.begin(), word.end()));
  if (word.size() > kMergeWindow) return encode_long(word, scratch, ids);
  merge(word, scratch);
  for (int32_t at = 0; at < std::ssize(word); at = scratch.symbols[at].next)
    ids.push_back(scratch.symbols[at].id);
}

// A long word goes a window at a time. A row of tokens is the encoding of its symbols exactly when every two
// neighbours are the encoding of theirs. So each window starts a few tokens back, and if its first token
// comes out as it was, the seam holds; if not, it starts further back.
void Bpe::encode_long(std::span<const int32_t> word, Scratch& scratch, std::vector<int32_t>& ids) const {
  const size_t first = ids.size();
  std::vector<size_t> starts;  // in the word, of each of its tokens so far
  for (size_t done = 0; done < word.size(); done += kMergeWindow) {
    const size_t end = std::min(done + kMergeWindow, word.size());
    size_t kept = starts.size(), start = 0;
    for (size_t back = 4;; back *= 2) {
      kept -= std::min(kept, back);
      start = kept == 0 ? 0 : starts[kept];
      merge(word.subspan(start, end - start), scratch);
      if (kept == 0 || (scratch.symbols[0].id == ids[first + kept])) break;
    }
    ids.resize(first + kept);
    starts.resize(kept);
    for (size_t at = 0; start + at < end; at = scratch.symbols[at].next) {
      ids.push_back(scratch.symbols[at].id);
      starts.push_back(start + at);
    }
  }
}

}  // namespace ft::detail
