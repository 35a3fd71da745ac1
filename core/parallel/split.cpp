#include "flashtape/core/parallel/split.h"

#include <numeric>

namespace ft {
namespace {

// Calls f with two views of each piece that `rank` holds: the first in `whole`, the second in `share`.
template <class F>
void for_each_piece(const Split& split, int rank, const Tensor& whole, const Tensor& share, const F& f) {
  const int ranks = split.group.size();
  for (int64_t start = 0; const int64_t section : split.sections) {
    const int64_t size = section / ranks, in_whole = start + rank * size, in_share = start / ranks;
    f(whole.slice(split.dim, in_whole, in_whole + size), share.slice(split.dim, in_share, in_share + size));
    start += section;
  }
}

}  // namespace

std::string detail::list_divisors(int64_t number) {
  std::string list = "1";
  for (int64_t divisor = 2; divisor <= number; ++divisor) {
    if (number % divisor == 0) list += join(", ", divisor);
  }
  return list;
}

Shape Split::whole_shape(const Shape& share) const {
  return is_whole() ? share : share.with(dim, share[dim] * group.size());
}

Tensor Split::share_of(const Tensor& whole) const {
  if (is_whole()) return whole;
  const auto divides = [&](int64_t section) { return section % group.size() == 0; };
  require(std::reduce(sections.begin(), sections.end()) == whole.dim(dim) &&
              std::ranges::all_of(sections, divides),
          "a split's sections must add up to dimension ", dim, " of ", whole.shape(), ", and ", group.size(),
          " ranks must divide each of them");
  Tensor share =
      Tensor::empty(whole.shape().with(dim, whole.dim(dim) / group.size()), whole.dtype(), whole.device());
  for_each_piece(*this, group.rank(), whole, share,
                 [](const Tensor& from, const Tensor& to) { to.copy_from(from); });
  return share;
}

Tensor Split::whole_of(const Tensor& share) const {
  if (is_whole()) return share;
  const Tensor shares = Tensor::empty({group.size(), share.numel()}, share.dtype());
  const auto of_rank = [&](int rank) { return shares.select(0, rank).reshape(share.shape()); };
  of_rank(group.rank()).copy_from(share);
  group.all_gather(shares).wait();
  Tensor whole = Tensor::empty(whole_shape(share.shape()), share.dtype());
  for (int rank = 0; rank < group.size(); ++rank)
    for_each_piece(*this, rank, whole, of_rank(rank),
                   [](const Tensor& to, const Tensor& from) { to.copy_from(from); });
  return whole;
}

void Split::fill_share(const Tensor& share, const std::function<void(const Tensor&)>& fill) const {
  if (is_whole()) return fill(share);
  const Tensor whole = Tensor::empty(whole_shape(share.shape()), share.dtype());
  fill(whole);
  share.copy_from(share_of(whole));
}

}  // namespace ft
