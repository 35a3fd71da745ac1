// Sampled softmax: a training loss that scores only a part of the vocabulary, and so multiplies less.
#pragma once

#include "flashtape/autograd/var.h"

namespace ft {

// The classes that one step scores: all of its targets, and an even spread of the others.
struct ClassSample {
  // Chooses `size` of `classes` classes, on the CPU, for the i32 targets. Consecutive steps choose different
  // others. Throws unless the size is over the number of distinct targets, and at most `classes`.
  static ClassSample choose(const Tensor& targets, int64_t classes, int64_t size, int64_t step);
  // The number of different classes among the targets.
  static int64_t distinct(const Tensor& targets, int64_t classes);

  Tensor ids;     // i32 [size]: the classes, the targets first
  Tensor places;  // i32 [classes]: each class's index in `ids`, or `size` if it is not there
};

// linear_cross_entropy among the sample's classes alone, which is a little lower than among all. The weight's
// other rows get no gradient. A target that is not in the sample throws, as one that is out of range does.
Var sampled_cross_entropy(const Var& x, const Var& weight, const Tensor& targets, const ClassSample& sample,
                          double softcap = 0);

}  // namespace ft
