// Ring attention: one sequence is split over several ranks, and K and V go round them.
#pragma once

#include <array>

#include "flashtape/ops/attention/attention.h"
#include "flashtape/ops/parallel/group.h"

namespace ft {

// `size` neighbouring ranks of a group, which share sequences of `length` tokens. Those are cut into 2 x size
// runs, and member r has the r-th from the start and the r-th from the end, which balances causal work.
class Ring {
 public:
  struct Run {
    int64_t begin, end;
  };

  Ring(const Group& group, int size, int64_t length);

  const Group& group() const { return group_; }
  int size() const { return size_; }
  int64_t length() const { return length_; }
  int member() const { return group_.rank() % size_; }
  std::array<Run, 2> runs_of(int member) const;

  // This rank's tokens of x [B, length, ...].
  Tensor share_of(const Tensor& x) const;

 private:
  Group group_;
  int size_;
  int64_t length_;
};

// Self-attention over the whole sequences, for this rank's share of q, k and v. It saves only those, o, m and
// l. It takes every fused option but a mask, a bias and packed sequences.
Var ring_attention(const Var& q, const Var& k, const Var& v, const Ring& ring,
                   const AttentionOptions& options = {});

}  // namespace ft
