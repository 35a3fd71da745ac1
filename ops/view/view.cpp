#include "flashtape/ops/view/view.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {
namespace {

void pass_through(Backward& pass) { pass.add_grad(0, pass.output_grad()); }

}  // namespace

Var reshape(const Var& x, const Shape& shape) {
  return record("reshape", {x}, x.value().reshape(shape), {},
                [](Backward& pass) { pass.add_grad(0, pass.output_grad().reshape(pass.input_shape(0))); });
}

Var permute(const Var& x, const Shape& order) {
  return record("permute", {x}, x.value().permute(order), {}, [order](Backward& pass) {
    Shape inverse = order;
    for (int d = 0; d < order.rank(); ++d) inverse[static_cast<int>(order[d])] = d;
    pass.add_grad(0, pass.output_grad().permute(inverse));
  });
}

Var transpose(const Var& x, int a, int b) {
  return record("transpose", {x}, x.value().transpose(a, b), {},
                [a, b](Backward& pass) { pass.add_grad(0, pass.output_grad().transpose(a, b)); });
}

Var slice(const Var& x, int dim, int64_t begin, int64_t end) {
  if (begin == 0 && end == x.dim(dim)) return x;
  return record("slice", {x}, x.value().slice(dim, begin, end), {}, [dim, begin, end](Backward& pass) {
    const auto [dx, accumulate] = pass.input_grad(0);
    if (!accumulate) dx.fill(0);
    dx.slice(dim, begin, end).add_from(pass.output_grad());
  });
}

Var broadcast_to(const Var& x, const Shape& shape) {
  return record("broadcast_to", {x}, x.value().broadcast_to(shape), {},
                [](Backward& pass) { detail::add_broadcast_grad(pass, 0, pass.output_grad()); });
}

Var contiguous(const Var& x) {
  return x.value().is_contiguous() ? x : record("contiguous", {x}, x.value().clone(), {}, pass_through);
}

Var cast(const Var& x, DType dtype) {
  if (!is_floating(dtype)) return x.value().to(dtype);  // a constant
  return x.dtype() == dtype ? x : record("cast", {x}, x.value().to(dtype), {}, pass_through);
}

Var concat(const std::vector<Var>& parts, int dim) {
  require(!parts.empty(), "concat: there is nothing to join");
  int64_t total = 0;
  for (const Var& part : parts) {
    require_alike("concat", parts[0].value(), part.value());
    require(part.rank() == parts[0].rank() && part.shape().without(dim) == parts[0].shape().without(dim),
            "concat: shapes ", parts[0].shape(), " and ", part.shape(), " differ outside dimension ", dim);
    total += part.dim(dim);
  }
  const Tensor y = Tensor::empty(parts[0].shape().with(dim, total), parts[0].dtype(), parts[0].device());
  for (int64_t begin = 0; const Var& part : parts) {
    y.slice(dim, begin, begin + part.dim(dim)).copy_from(part.value());
    begin += part.dim(dim);
  }
  return record("concat", parts, y, {}, [dim, count = static_cast<int>(parts.size())](Backward& pass) {
    int64_t begin = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t end = begin + pass.input_shape(i)[dim];
      pass.add_grad(i, pass.output_grad().slice(dim, std::exchange(begin, end), end));
    }
  });
}

}  // namespace ft
