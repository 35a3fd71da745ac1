#include "flashtape/ops/reduce/reduce.h"

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/index/along.h"
#include "flashtape/ops/reduce/formulas.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

Tensor detail::sum_to(const Tensor& x, const Shape& shape) {
  return shape.numel() == x.numel() ? x.reshape(shape) : sum_of(kIdentity, shape, x);
}

// A first sum goes straight to its place.
void detail::add_broadcast_grad(Backward& pass, int input, const Tensor& grad) {
  if (!pass.needs_grad(input)) return;
  const Shape& shape = pass.input_shape(input);
  if (shape.numel() == grad.numel()) return pass.add_grad(input, grad.reshape(shape));
  const GradTarget target = pass.input_grad(input);
  target.accumulate ? target.put(sum_to(grad, shape))
                    : reduce_into({target.tensor}, grad.shape(), kIdentity, grad);
}

namespace {

// y = scale * the sum of x down to `shape`. Saves nothing.
Var scaled_sum(const char* op, const Var& x, const Shape& shape, double scale) {
  const Tensor y = empty_in_order_of(x.value(), shape, is_floating(x.dtype()) ? x.dtype() : DType::i32);
  run_loops(Add::of_partials(), x.shape(), std::array{y, x.value()}, scale);
  return record(op, {x}, y, {}, [scale](Backward& pass) {
    const Tensor& dy = pass.output_grad();
    pass.add_grad(0, (scale == 1 ? dy : (dy * scale).value()).broadcast_to(pass.input_shape(0)));
  });
}

Var kept_or_dropped(const Var& y, int dim, bool keep_dim) { return keep_dim ? y : squeeze(y, dim); }

// The values and their indices, with the dimension kept.
template <bool kLarger>
std::pair<Tensor, Tensor> find_best(const char* op, const Tensor& x, int dim) {
  require(x.dim(dim) >= 1, op, ": dimension ", dim, " of ", x.shape(), " is empty");
  require(x.dim(dim) <= Best<kLarger>::kMostPositions, op,
          ": the dimension can have at most 2^24 elements, got ", x.shape());
  const Shape shape = x.shape().with(dim, 1);
  const Tensor values = empty_in_order_of(x, shape, x.dtype()),
               indices = empty_in_order_of(x, shape, DType::i32);
  reduce_into<Best<kLarger>>({values, indices}, x.shape(), WithPosition(), x, Tensor());
  return {values, indices};
}

template <bool kLarger>
Var best(const char* op, const Var& x, int dim, bool keep_dim) {
  const std::pair<Tensor, Tensor> found = find_best<kLarger>(op, x.value(), dim);
  return kept_or_dropped(record_picked(op, x, dim, found.second, found.first), dim, keep_dim);
}

template <bool kLarger>
Tensor index_of_best(const char* op, const Var& x, int dim, bool keep_dim) {
  const Tensor indices = find_best<kLarger>(op, x.value(), dim).second.contiguous();
  return keep_dim ? indices : indices.select(dim, 0);
}

}  // namespace

Var sum(const Var& x) { return scaled_sum("sum", x, {}, 1); }

Var mean(const Var& x) {
  require_floating("mean", x.value());
  return scaled_sum("mean", x, {}, 1 / static_cast<double>(x.value().numel()));
}

Var sum(const Var& x, int dim, bool keep_dim) {
  return kept_or_dropped(scaled_sum("sum", x, x.shape().with(dim, 1), 1), dim, keep_dim);
}

Var mean(const Var& x, int dim, bool keep_dim) {
  require_floating("mean", x.value());
  return kept_or_dropped(scaled_sum("mean", x, x.shape().with(dim, 1), 1 / static_cast<double>(x.dim(dim))),
                         dim, keep_dim);
}

Var max(const Var& x, int dim, bool keep_dim) { return best<true>("max", x, dim, keep_dim); }
Var min(const Var& x, int dim, bool keep_dim) { return best<false>("min", x, dim, keep_dim); }
Tensor argmax(const Var& x, int dim, bool keep_dim) {
  return index_of_best<true>("argmax", x, dim, keep_dim);
}
Tensor argmin(const Var& x, int dim, bool keep_dim) {
  return index_of_best<false>("argmin", x, dim, keep_dim);
}

}  // namespace ft
