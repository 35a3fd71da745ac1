// Sums for other ops' use, in a fixed order.
#pragma once

#include "flashtape/autograd/tape.h"
#include "flashtape/core/map.h"

namespace ft::detail {

// Sums formula(inputs...) down to `shape`, which broadcasts to the first input's. The result is contiguous,
// and in f32 (or f64).
template <class Formula, class... More>
Tensor sum_of(const Formula& formula, const Shape& shape, const Tensor& first, const More&... more) {
  Tensor sums = Tensor::empty(shape, accumulator_of(first.dtype()), first.device());
  reduce_into({sums}, first.shape(), formula, first, more...);
  return sums;
}

// The same for the elements of x. If there is nothing to sum, it returns a view of x.
Tensor sum_to(const Tensor& x, const Shape& shape);

// Adds the gradient of an input that its op broadcast.
void add_broadcast_grad(Backward& pass, int input, const Tensor& grad);

}  // namespace ft::detail
