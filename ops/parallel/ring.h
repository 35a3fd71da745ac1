// Ring attention: each sequence is split over several ranks, which pass their K and V round a ring.
#pragma once

#include <array>

#include "flashtape/core/parallel/group.h"
#include "flashtape/ops/attention/attention.h"

namespace ft {

// A ring of `size` consecutive ranks of a group, which share sequences of `length` tokens. Each sequence is
// cut into 2 * size segments. Member r holds the r-th segment from the start and the r-th from the end, which
// balances the work of causal attention.
class Ring {
 public:
  // A segment: the tokens [begin, end) of a sequence.
  struct Run {
    int64_t begin, end;
  };

  // Throws unless `size` divides the group's size, and `length` is from 2 * size to 2^29.
  Ring(const Group& group, int size, int64_t length);

  const Group& group() const { return group_; }
  int size() const { return size_; }
  int64_t length() const { return length_; }
  int member() const { return group_.rank() % size_; }  // this rank's index in its ring
  std::array<Run, 2> runs_of(int member) const;

  // Returns a copy of this rank's two segments of x [B, length, ...], joined along dimension 1.
  Tensor share_of(const Tensor& x) const;

 private:
  Group group_;
  int size_;
  int64_t length_;
};

// Self-attention over the full sequences, given this rank's share of q, k and v. It saves only that share and
// its o, m and l. It needs a fused backend, and throws if the options have a mask, a bias, packed sequences
// or a `part`.
Var ring_attention(const Var& q, const Var& k, const Var& v, const Ring& ring,
                   const AttentionOptions& options = {});

}  // namespace ft
