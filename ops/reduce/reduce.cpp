#include "flashtape/ops/reduce/reduce.h"

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/view/view.h"

namespace ft {

Tensor detail::sum_to(const Tensor& x, const Shape& shape, const Tensor& into) {
  const int extra = x.rank() - shape.rank();
  const auto wanted = [&](int d) { return d < extra ? 1 : shape[d - extra]; };
  Tensor result = x;
  for (int first = 0; first < x.rank(); ++first) {
    if (result.dim(first) == wanted(first)) continue;
    Shape next = result.shape();  // neighbouring dimensions are summed in one pass
    int last = first;
    for (; last < x.rank() && wanted(last) == 1; ++last) next[last] = 1;
    const Tensor in = dense(result);
    dispatch_floating(in.dtype(), [&]<class T>() {
      const Shape& from = in.shape();
      result = sum_terms(in.device(), from.numel(0, first), from.numel(first, last), from.numel(last),
                         PlainTerm<T>{{in.data<T>()}}, next.numel() == shape.numel() ? into : Tensor());
    });
    result = result.reshape(next);
  }
  if (into.defined() && result.storage() != into.storage()) into.copy_from(result.reshape(into.shape()));
  return into.defined() ? into.reshape(shape) : result.reshape(shape);
}

// A parameter's first sum goes straight to its place.
void detail::add_broadcast_grad(Backward& pass, int input, const Tensor& grad) {
  if (!pass.needs_grad(input)) return;
  const Shape& shape = pass.input_shape(input);
  if (shape.numel() == grad.numel()) return pass.add_grad(input, grad.reshape(shape));
  const GradTarget target = pass.input_grad(input);
  const bool direct = !target.accumulate && target.tensor.dtype() == accumulator_of(grad.dtype());
  direct ? void(sum_to(grad, shape, target.tensor)) : target.put(sum_to(grad, shape));
}

namespace {

// y = scale * the sum of x down to `shape`. Saves nothing.
Var scaled_sum(const char* op, const Var& x, const Shape& shape, double scale) {
  require_floating(op, x.value());
  const Tensor y = (Var(detail::sum_to(x.value(), shape)) * scale).value().to(x.dtype());
  return record(op, {x}, y, {}, [scale](Backward& pass) {
    pass.add_grad(0, (Var(pass.output_grad()) * scale).value().broadcast_to(pass.input_shape(0)));
  });
}

Var scaled_sum(const char* op, const Var& x, int dim, bool keep_dim, double scale) {
  const Var y = scaled_sum(op, x, x.shape().with(dim, 1), scale);
  return keep_dim ? y : reshape(y, x.shape().without(dim));
}

}  // namespace

Var sum(const Var& x) { return scaled_sum("sum", x, {}, 1); }
Var mean(const Var& x) { return scaled_sum("mean", x, {}, 1 / static_cast<double>(x.value().numel())); }
Var sum(const Var& x, int dim, bool keep_dim) { return scaled_sum("sum", x, dim, keep_dim, 1); }

Var mean(const Var& x, int dim, bool keep_dim) {
  return scaled_sum("mean", x, dim, keep_dim, 1 / static_cast<double>(x.dim(dim)));
}

}  // namespace ft
