#pragma once

#include "flashtape/autograd/parameters.h"
#include "flashtape/core/parallel/group.h"

namespace ft::detail {

// The elements [begin, end) of the flat buffers.
struct FlatRange {
  int64_t begin, end;

  static FlatRange of(const Parameters::Entry& entry) {
    return {entry.offset, entry.offset + entry.master.numel()};
  }
  // With the padding that follows it.
  static FlatRange padded(const Parameters::Entry& entry);

  int64_t size() const { return end - begin; }
  FlatRange within(FlatRange other) const {
    const int64_t first = std::clamp(begin, other.begin, other.end);
    return {first, std::clamp(end, first, other.end)};
  }
  // These elements of a buffer that starts at element `first`.
  Tensor in(const Tensor& buffer, int64_t first = 0) const {
    return buffer.slice(0, begin - first, end - first);
  }
};

// Which rank updates which part of the flat buffers (ZeRO-1). For a group of one, that rank has all.
class Shards {
 public:
  // Splits into equal shards, and moves any cut that falls inside one of the `indivisible` ranges to its
  // nearest edge.
  Shards(const Group& group, int64_t elements, const std::vector<FlatRange>& indivisible);

  const Group& group() const { return group_; }
  const std::vector<int64_t>& starts() const { return starts_; }
  FlatRange of_rank(int rank) const { return {starts_[rank], starts_[rank + 1]}; }
  FlatRange own() const { return of_rank(group_.rank()); }

  // The values of a range, from the piece of it that each rank holds. With several ranks, it is a copy on the
  // CPU.
  Tensor gather(FlatRange range, const Tensor& own_piece) const;
  // Sends each rank's updated weights to the others.
  void share_weights(const Parameters::Flat& flat) const;

 private:
  Group group_;
  std::vector<int64_t> starts_;
};

}  // namespace ft::detail
