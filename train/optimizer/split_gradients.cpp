#include "flashtape/train/optimizer/split_gradients.h"

#include <map>

#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

// Within each kind of parameter, Parameters::flat() keeps the split ones together and the whole ones
// together. So one range covers each of those sets.
SplitGradients::SplitGradients(const Parameters& parameters, FlatRange shard)
    : group_(parameters.tensor_ranks()), all_(shard.in(parameters.flat().grad)) {
  std::map<std::pair<Parameters::Kind, bool>, FlatRange> ranges;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.frozen()) continue;
    const FlatRange own = FlatRange::padded(entry);
    ranges.try_emplace({entry.kind, entry.split.is_whole()}, own).first->second.end = own.end;
  }
  for (const auto& [key, range] : ranges) {
    const bool is_whole = key.second;
    const FlatRange own = range.within(shard);
    if (own.size() > 0) (is_whole ? of_whole_ : of_split_).push_back(own.in(parameters.flat().grad));
  }
}

void SplitGradients::sum_whole_parameters() const {
  for (const Tensor& gradients : of_whole_) group_.all_reduce(gradients).wait();
}

// Every rank has a copy of the whole parameters, so only rank 0 counts them.
Tensor SplitGradients::sum_of_squares() const {
  Tensor squares;
  if (group_.rank() == 0) {
    squares = squared_norm(all_);
  } else {
    squares = Tensor::zeros({1, 1, 1}, all_.dtype(), all_.device());
    for (const Tensor& gradients : of_split_) squares.add_from(squared_norm(gradients));
  }
  group_.all_reduce(squares).wait();
  return squares;
}

}  // namespace ft::detail
