#include "flashtape/ops/index/index.h"

#include "flashtape/ops/index/along.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

// The index on the device of x.
Tensor checked_index(const char* op, const Var& x, const Tensor& index, int rank) {
  require(index.defined() && index.dtype() == DType::i32 && index.rank() == rank, op,
          ": expected i32 indices of rank ", rank, ", got ", index);
  return index.to(x.device());
}

// A list of indices, shaped so that it broadcasts to whole slices of x.
Tensor index_of_slices(const char* op, const Var& x, int dim, const Tensor& index) {
  Shape shape;
  for (int d = 0; d < x.rank(); ++d) shape.push_back(1);
  return checked_index(op, x, index, 1).reshape(shape.with(dim, index.numel()));
}

Var record_read(const char* op, const char* what, const Var& x, int dim, const Tensor& index,
                const Tensor& y) {
  return record(
      op, {x}, read_along(what, y, x.value(), dim, index), {{"index", index}}, [what, dim](Backward& pass) {
        const auto [dx, accumulate] = pass.input_grad(0);
        add_along(what, dx, accumulate ? dx : Tensor(), dim, pass.saved("index"), pass.output_grad());
      });
}

}  // namespace

Var gather(const Var& x, int dim, const Tensor& index) {
  const Tensor indices = checked_index("gather", x, index, x.rank());
  Var source = x;
  for (int d = 0; d < x.rank(); ++d) {
    if (d == x.shape().axis(dim)) continue;
    require(index.dim(d) <= x.dim(d), "gather: the index, ", index.shape(), ", is larger than x, ", x.shape(),
            ", in dimension ", d);
    source = slice(source, d, 0, index.dim(d));
  }
  return record_read("gather", "gather: index", source, dim, indices,
                     Tensor::empty(index.shape(), x.dtype(), x.device()));
}

Var index_select(const Var& x, int dim, const Tensor& index) {
  const Tensor indices = index_of_slices("index_select", x, dim, index);
  return record_read("index_select", "index_select: index", x, dim, indices,
                     empty_in_order_of(x.value(), x.shape().with(dim, index.numel()), x.dtype()));
}

Var index_add(const Var& x, int dim, const Tensor& index, const Var& source) {
  constexpr const char* kWhat = "index_add: index";
  const Tensor indices = index_of_slices("index_add", x, dim, index);
  require_alike("index_add", x.value(), source.value());
  require(source.shape() == x.shape().with(dim, index.numel()), "index_add: the source is ", source.shape(),
          ", but must be ", x.shape().with(dim, index.numel()));
  const Tensor y = empty_in_order_of(largest_of(std::array{x.value(), source.value()}), x.shape(), x.dtype());
  add_along(kWhat, y, x.value(), dim, indices, source.value());
  return record("index_add", {x, source}, y, {{"index", indices}}, [dim](Backward& pass) {
    const Tensor& dy = pass.output_grad();
    pass.add_grad(0, dy);
    if (!pass.needs_grad(1)) return;
    const Tensor picked = empty_in_order_of(dy, pass.input_shape(1), dy.dtype());
    pass.add_grad(1, read_along(kWhat, picked, dy, dim, pass.saved("index")));
  });
}

}  // namespace ft
