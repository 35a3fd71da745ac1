// all_reduce is its own derivative, and all_gather and reduce_scatter are each other's.
#include "flashtape/ops/parallel/collectives.h"

#include "flashtape/autograd/tape.h"

namespace ft {
namespace {

// A contiguous copy that the ranks can sum in place. MPI has no 16-bit numbers.
Tensor copy_to_sum(const Tensor& x) {
  const DType dtype = x.device() == Device::cpu ? accumulator_of(x.dtype()) : x.dtype();
  Tensor copy = Tensor::empty(x.shape(), dtype, x.device());
  copy.copy_from(x);
  return copy;
}

Tensor sum_of_ranks(const Tensor& x, const Group& group) {
  const Tensor sum = copy_to_sum(x);
  group.all_reduce(sum).wait();
  return sum.to(x.dtype());
}

// These two see a whole tensor as [before, ranks, rest], where `before` covers the dimensions before `dim`.
Tensor gathered(const Tensor& x, int dim, const Group& group) {
  const Shape own{x.shape().numel(0, dim), x.shape().numel(dim)};
  const Tensor parts = Tensor::empty({group.size(), own[0], own[1]}, x.dtype(), x.device());
  parts.select(0, group.rank()).copy_from(x.reshape(own));
  group.all_gather(parts).wait();
  return parts.transpose(0, 1).reshape(x.shape().with(dim, x.dim(dim) * group.size())).contiguous();
}

Tensor scattered(const Tensor& x, int dim, const Group& group) {
  const Shape by_rank{x.shape().numel(0, dim), group.size(), x.shape().numel(dim) / group.size()};
  const Tensor parts = copy_to_sum(x.reshape(by_rank).transpose(0, 1));
  group.reduce_scatter(parts).wait();
  const Tensor own = parts.select(0, group.rank()).reshape(x.shape().with(dim, x.dim(dim) / group.size()));
  return own.to(x.dtype()).clone();  // A view would keep all the parts alive.
}

int checked_dim(const char* op, const Var& x, int dim) {
  require(-x.rank() <= dim && dim < x.rank(), op, ": ", x.value(), " has no dimension ", dim);
  return dim < 0 ? dim + x.rank() : dim;
}

}  // namespace

Var all_reduce(const Var& x, const Group& group) {
  require_floating("all_reduce", x.value());
  return record("all_reduce", {x}, sum_of_ranks(x.value(), group), {},
                [group](Backward& pass) { pass.add_grad(0, sum_of_ranks(pass.output_grad(), group)); });
}

Var all_gather(const Var& x, int dim, const Group& group) {
  dim = checked_dim("all_gather", x, dim);
  return record("all_gather", {x}, gathered(x.value(), dim, group), {}, [dim, group](Backward& pass) {
    pass.add_grad(0, scattered(pass.output_grad(), dim, group));
  });
}

Var reduce_scatter(const Var& x, int dim, const Group& group) {
  require_floating("reduce_scatter", x.value());
  dim = checked_dim("reduce_scatter", x, dim);
  require(x.dim(dim) % group.size() == 0, "reduce_scatter: ", group.size(), " ranks do not divide dimension ",
          dim, " of ", x.shape());
  return record("reduce_scatter", {x}, scattered(x.value(), dim, group), {},
                [dim, group](Backward& pass) { pass.add_grad(0, gathered(pass.output_grad(), dim, group)); });
}

}  // namespace ft
