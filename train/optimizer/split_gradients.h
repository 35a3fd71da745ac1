#pragma once

#include "flashtape/train/optimizer/shards.h"

namespace ft::detail {

// The gradients in one shard of the flat buffer, when tensor ranks may have split some of the parameters.
class SplitGradients {
 public:
  SplitGradients(const Parameters& parameters, FlatRange shard);

  // Each tensor rank has found only a part of the gradient of a parameter that they all hold whole. Adds up
  // those parts.
  void sum_whole_parameters() const;
  // The sum of the gradients' squares over all tensor ranks, in which each weight counts once.
  Tensor sum_of_squares() const;
  // Lets that sum skip the unused rows of this range. It is for a single rank, and ranges must come in order.
  void skip_unused_rows(FlatRange table, const Tensor& used_rows);

 private:
  struct Counted {
    FlatRange range;
    Tensor used_rows{};  // as in Leaf, or undefined
  };

  Group group_;
  Tensor flat_;
  std::vector<FlatRange> of_whole_;
  std::vector<Counted> counted_;  // by this rank
};

}  // namespace ft::detail
