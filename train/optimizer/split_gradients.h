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

 private:
  Group group_;
  Tensor all_;
  std::vector<Tensor> of_whole_, of_split_;  // views of all_
};

}  // namespace ft::detail
