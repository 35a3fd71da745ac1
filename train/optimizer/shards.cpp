#include "flashtape/train/optimizer/shards.h"

#include "flashtape/core/kernel.h"

namespace ft::detail {

FlatRange FlatRange::padded(const Parameters::Entry& entry) {
  return {entry.offset, entry.offset + round_up(entry.master.numel(), Parameters::kAlignment)};
}

Shards::Shards(const Group& group, int64_t elements, const std::vector<FlatRange>& indivisible)
    : group_(group) {
  const int64_t units = elements / Parameters::kAlignment;
  for (int shard = 0; shard <= group.size(); ++shard) {
    int64_t cut = units * shard / group.size() * Parameters::kAlignment;
    for (const FlatRange& range : indivisible) {
      if (range.begin < cut && cut < range.end)
        cut = cut - range.begin < range.end - cut ? range.begin : range.end;
    }
    starts_.push_back(cut);
  }
}

Tensor Shards::gather(FlatRange range, const Tensor& own_piece) const {
  if (group_.size() == 1) return own_piece;
  Tensor whole = Tensor::empty({range.size()}, own_piece.dtype());
  for (int rank = 0; rank < group_.size(); ++rank) {
    const FlatRange piece = of_rank(rank).within(range);
    if (piece.size() == 0) continue;
    if (rank == group_.rank()) piece.in(whole, range.begin).copy_from(own_piece);
    group_.broadcast(piece.in(whole, range.begin), rank).wait();
  }
  return whole;
}

void Shards::share_weights(const Parameters::Flat& flat) const {
  if (group_.size() == 1) return;
  std::vector<Transfer> transfers(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank)
    transfers[rank] = group_.broadcast(of_rank(rank).in(flat.master), rank);
  for (Transfer& transfer : transfers) transfer.wait();
  if (flat.value.dtype() != flat.master.dtype()) flat.value.copy_from(flat.master);
}

}  // namespace ft::detail
