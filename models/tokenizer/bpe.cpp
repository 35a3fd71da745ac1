#include "flashtape/models/tokenizer/bpe.h"

#include <algorithm>
#include <bit>

namespace ft::detail {

Bpe::Bpe(const std::array<int32_t, 256>& byte_ids, std::vector<Merge> merges,
         const std::vector<std::string>& pieces)
    : byte_ids_(byte_ids), merges_(std::move(merges)), ranks_(std::bit_ceil(4 * merges_.size() + 1), kNone) {
  for (const std::string& piece : pieces) lengths_.push_back(piece.size());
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
void Bpe::merge(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  auto& symbols = scratch.symbols;
  auto& queue = scratch.queue;
  const auto size = static_cast<int32_t>(word.size());
  symbols.resize(size);
  for (int32_t i = 0; i < size; ++i)
    symbols[i] = {byte_ids_[static_cast<unsigned char>(word[i])], i - 1, i + 1};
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
  for (int32_t at = 0; at < size; at = symbols[at].next) ids.push_back(symbols[at].id);
}

// A long word goes a window at a time. A row of tokens is the encoding of its bytes exactly when every two
// neighbours are the encoding of theirs. So each window starts a few tokens back, and if its first token
// comes out as it was, the seam holds; if not, it starts further back.
size_t Bpe::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  constexpr size_t kWindow = 1024;
  const size_t given = word.size();
  const auto has_token = [&](char byte) { return byte_ids_[static_cast<unsigned char>(byte)] != kNone; };
  if (!std::ranges::all_of(word, has_token)) {
    scratch.known.clear();
    std::ranges::copy_if(word, std::back_inserter(scratch.known), has_token);
    word = scratch.known;
  }
  const size_t first = ids.size();
  merge(word.substr(0, kWindow), scratch, ids);
  std::vector<int32_t> fresh;
  for (size_t done = kWindow; done < word.size(); done += kWindow) {
    size_t kept = ids.size(), start = done;
    for (size_t back = 4; kept == ids.size() || (kept > first && fresh[0] != ids[kept]); back *= 2) {
      for (size_t i = 0; i < back && kept > first; ++i) start -= lengths_[ids[--kept]];
      fresh.clear();
      merge(word.substr(start, done + kWindow - start), scratch, fresh);
    }
    ids.resize(kept);
    ids.insert(ids.end(), fresh.begin(), fresh.end());
  }
  return given - word.size();
}

}  // namespace ft::detail
