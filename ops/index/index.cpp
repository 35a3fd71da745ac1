#include "flashtape/ops/index/index.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/embedding/kernels.h"
#include "flashtape/ops/index/formulas.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

// The index on the device of x, and contiguous.
Tensor checked_index(const char* op, const Var& x, const Tensor& index, int rank) {
  require_floating(op, x.value());
  require(index.defined() && index.dtype() == DType::i32 && index.rank() == rank, op,
          ": expected i32 indices of rank ", rank, ", got ", index);
  require(index.numel() < INT_MAX / 2, op, ": there can be at most 2^30 indices, got ", index);
  return index.to(x.device()).contiguous();
}

// x as a table with a row for each of its slices along `dim`; and back, to a shape that is given.
Var as_table(const Var& x, int dim) {
  return reshape(transpose(x, 0, dim), {x.dim(dim), x.shape().without(dim).numel()});
}

Var from_table(const Var& table, Shape shape, int dim) {
  std::swap(shape[0], shape[dim]);
  return transpose(reshape(table, shape), 0, dim);
}

void gather_backward(Backward& pass, int axis) {
  const Tensor dy = pass.output_grad().contiguous();
  const Tensor dx = Tensor::zeros(pass.input_shape(0), accumulator_of(dy.dtype()), dy.device());
  dispatch_floating(dy.dtype(), [&]<class T>() {
    const ScatterElements<T> formula{dx.dim(axis),
                                     dy.dim(axis),
                                     dy.shape().numel(axis + 1),
                                     dy.data<T>(),
                                     pass.saved("index").data<int32_t>(),
                                     dx.mutable_data<Real<T>>()};
    run_as<T>(dy.device(), Each<ScatterElements<T>>{dy.shape().without(axis).numel(), formula});
  });
  pass.add_grad(0, dx);
}

Tensor largest_indices(const char* op, const Tensor& x, int64_t k, int dim) {
  require_floating(op, x);
  require(0 <= k && k <= x.dim(dim), op, ": cannot take ", k, " from dimension ", dim, " of ", x.shape());
  require(x.dim(dim) <= LargestOfRow<float>::kMostWidth, op,
          ": the dimension can have at most 2^24 elements, got ", x.shape());
  const Tensor rows = dense(x.transpose(dim, -1));
  const Tensor indices = Tensor::empty(rows.shape().with(-1, k), DType::i32, x.device());
  dispatch_floating(x.dtype(), [&]<class T>() {
    for_each_row(rows, LargestOfRow<T>{static_cast<int>(k), rows.data<T>(), indices.mutable_data<int32_t>()},
                 2 * k + 1);
  });
  return indices.transpose(dim, -1).contiguous();
}

}  // namespace

Var gather(const Var& x, int dim, const Tensor& index) {
  const Tensor indices = checked_index("gather", x, index, x.rank());
  const int axis = x.shape().axis(dim);
  Var source = x;
  for (int d = 0; d < x.rank(); ++d) {
    require(d == axis || index.dim(d) <= x.dim(d), "gather: the index, ", index.shape(),
            ", is larger than x, ", x.shape(), ", in dimension ", d);
    if (d != axis) source = slice(source, d, 0, index.dim(d));
  }
  const Tensor in = source.value().contiguous(), y = Tensor::empty(index.shape(), x.dtype(), x.device());
  dispatch_floating(y.dtype(), [&]<class T>() {
    const GatherElements<T> formula{IndexCheck("gather: index", x.dim(axis), y.device()),
                                    x.dim(axis),
                                    y.dim(axis),
                                    y.shape().numel(axis + 1),
                                    in.data<T>(),
                                    indices.data<int32_t>(),
                                    y.mutable_data<T>()};
    run_as<T>(y.device(), Each<GatherElements<T>>{y.numel(), formula});
  });
  IndexCheck::finish();
  return record("gather", {source}, y, {{"index", indices}},
                [axis](Backward& pass) { gather_backward(pass, axis); });
}

Var index_select(const Var& x, int dim, const Tensor& index) {
  const Tensor indices = checked_index("index_select", x, index, 1);
  const Var rows = take_rows("index_select", "index_select: index", as_table(x, dim), indices, x.dim(dim));
  return from_table(rows, x.shape().with(dim, index.numel()), dim);
}

Var index_add(const Var& x, int dim, const Tensor& index, const Var& source) {
  constexpr const char* kWhat = "index_add: index";
  const Tensor indices = checked_index("index_add", x, index, 1);
  require_alike("index_add", x.value(), source.value());
  require(source.shape() == x.shape().with(dim, index.numel()), "index_add: the source is ", source.shape(),
          ", but must be ", x.shape().with(dim, index.numel()));
  run(x.device(), Each<CheckIndices>{index.numel(),
                                     {IndexCheck(kWhat, x.dim(dim), x.device()), indices.data<int32_t>()}});
  IndexCheck::finish();

  const Var table = as_table(x, dim), rows = as_table(source, dim);
  const Tensor y = table.value().clone();
  scatter_rows(rows.value(), indices, {y, true});
  const Var sums = record("index_add", {table, rows}, y, {{"index", indices}}, [](Backward& pass) {
    const Tensor& dy = pass.output_grad();
    pass.add_grad(0, dy);
    if (pass.needs_grad(1)) pass.add_grad(1, gather_rows(kWhat, dy, pass.saved("index"), dy.dim(0)));
  });
  return from_table(sums, x.shape(), dim);
}

TopK topk(const Var& x, int64_t k, int dim) {
  const Tensor indices = largest_indices("topk", x.value(), k, dim);
  return {gather(x, dim, indices), indices};
}

Var max(const Var& x, int dim, bool keep_dim) {
  const Var largest = gather(x, dim, largest_indices("max", x.value(), 1, dim));
  return keep_dim ? largest : squeeze(largest, dim);
}

Tensor argmax(const Var& x, int dim, bool keep_dim) {
  const Tensor indices = largest_indices("argmax", x.value(), 1, dim);
  return keep_dim ? indices : indices.select(dim, 0);
}

}  // namespace ft
