#include "flashtape/models/tokenizer/bpe.h"

#include <algorithm>
#include <bit>

namespace ft::detail {

constexpr size_t kShortWord = 32, kMergeWindow = 1024;

Bpe::Bpe(std::vector<Merge> merges)
    : merges_(std::move(merges)), slots_(std::bit_ceil(2 * merges_.size() + 1)) {
  for (uint32_t rank = 0; const Merge& m : merges_)
    slots_[slot_of(m.left, m.right)] = {pair_of(m.left, m.right), rank++, m.result};
}

// The pair's slot, or the empty one where it would be.
inline size_t Bpe::slot_of(int32_t left, int32_t right) const {
  const uint64_t pair = pair_of(left, right);
  for (size_t slot = pair * 0x9E3779B97F4A7C15 >> 36;; ++slot) {
    slot &= slots_.size() - 1;
    if (slots_[slot].pair == pair || slots_[slot].result == kNone) return slot;
  }
}

// In a short word, looking through all pairs is faster than keeping a heap.
void Bpe::encode_short(std::span<const int32_t> word, std::vector<int32_t>& ids) const {
  struct Symbol {
    int32_t id, merged;  // with the next one
    uint32_t rank;
  };
  std::array<Symbol, kShortWord> symbols;
  size_t size = word.size();
  const auto rate = [&](size_t at) {
    const Slot slot = at + 1 < size ? slots_[slot_of(symbols[at].id, symbols[at + 1].id)] : Slot();
    symbols[at] = {symbols[at].id, slot.result, slot.rank};
  };
  for (size_t at = 0; at < size; ++at) symbols[at].id = word[at];
  for (size_t at = 0; at < size; ++at) rate(at);
  for (;;) {
    uint64_t best = UINT64_MAX;
    for (size_t at = 0; at + 1 < size; ++at) best = std::min(best, uint64_t{symbols[at].rank} << 32 | at);
    if (best >> 32 == UINT32_MAX) break;
    const size_t at = best & UINT32_MAX;
    symbols[at].id = symbols[at].merged;
    std::copy(symbols.data() + at + 2, symbols.data() + size, symbols.data() + at + 1);
    --size;
    rate(at);
    if (at > 0) rate(at - 1);
  }
  for (size_t at = 0; at < size; ++at) ids.push_back(symbols[at].id);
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
    const uint32_t rank = slots_[slot_of(symbols[at].id, symbols[symbols[at].next].id)].rank;
    if (rank == UINT32_MAX) return;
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
  if (word.size() <= kShortWord) return encode_short(word, ids);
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
