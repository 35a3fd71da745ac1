#include "flashtape/train/optimizer/split_gradients.h"

#include <map>

#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

// Within each kind of parameter, Parameters::flat() keeps the split ones together and the whole ones
// together. So one range covers each of those sets.
SplitGradients::SplitGradients(const Parameters& parameters, FlatRange shard)
    : group_(parameters.tensor_ranks()), flat_(parameters.flat().grad) {
  std::map<std::pair<Parameters::Kind, bool>, FlatRange> ranges;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.frozen()) continue;
    const FlatRange own = FlatRange::padded(entry);
    ranges.try_emplace({entry.kind, entry.split.is_whole()}, own).first->second.end = own.end;
  }
  // Every rank has a copy of the whole parameters, so only rank 0 counts them.
  if (group_.rank() == 0) counted_.push_back({shard});
  for (const auto& [key, range] : ranges) {
    const bool is_whole = key.second;
    const FlatRange own = range.within(shard);
    if (own.size() > 0 && is_whole) of_whole_.push_back(own);
    if (own.size() > 0 && !is_whole && group_.rank() > 0) counted_.push_back({own});
  }
}

void SplitGradients::sum_whole_parameters() const {
  for (const FlatRange& range : of_whole_) group_.all_reduce(range.in(flat_)).wait();
}

void SplitGradients::skip_unused_rows(FlatRange table, const Tensor& used_rows) {
  const int64_t end = std::exchange(counted_.back().range.end, table.begin);
  counted_.insert(counted_.end(), {{table, used_rows}, {{round_up(table.end, Parameters::kAlignment), end}}});
}

Tensor SplitGradients::sum_of_squares() const {
  const Tensor sums = Tensor::zeros({std::ssize(counted_) + 1, 1, 1}, flat_.dtype(), flat_.device());
  std::vector<std::function<void()>> jobs;
  for (int64_t i = 0; const Counted& part : counted_) {
    if (part.range.size() == 0) continue;
    jobs.emplace_back([&, sum = sums.slice(0, i, i + 1)] {
      sum.copy_from(squared_norm(part.range.in(flat_), part.used_rows));
    });
    ++i;
  }
  side_by_side(flat_.device(), jobs);
  Tensor squares = sum_to(sums, {1, 1, 1});
  group_.all_reduce(squares).wait();
  return squares;
}

Tensor squared_norm(const Tensor& flat, const Tensor& used_rows) {
  if (!used_rows.defined()) return sum_of(Square(), {}, flat).reshape({1, 1, 1});
  const Tensor squares = Tensor::zeros({1, used_rows.numel(), 1}, flat.dtype(), flat.device());
  dispatch_floating(flat.dtype(), [&]<class T>() {
    using R = Real<T>;
    for_used_rows(flat.reshape({used_rows.numel(), -1}), used_rows,
                  SquaresOfRows<R>{flat.data<R>(), squares.mutable_data<R>()});
  });
  return sum_to(squares, {1, 1, 1});
}

}  // namespace ft::detail
