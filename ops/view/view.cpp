#include "flashtape/ops/view/view.h"

#include <numeric>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/host_values.h"
#include "flashtape/ops/compare/compare.h"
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
  detail::note_host_values(begin, end);
  if (begin == 0 && end == x.dim(dim)) return x;
  return record("slice", {x}, x.value().slice(dim, begin, end), {}, [dim, begin, end](Backward& pass) {
    const auto [dx, accumulate] = pass.input_grad(0);
    if (!accumulate && dx.dim(dim) * dx.strides()[dim] <= 64) {
      dx.fill(0);  // which is faster than writing parts of each cache line
    } else if (!accumulate) {
      dx.slice(dim, 0, begin).fill(0), dx.slice(dim, end, dx.dim(dim)).fill(0);
    }
    GradTarget{dx.slice(dim, begin, end), accumulate}.put(pass.output_grad());
  });
}

Var broadcast_to(const Var& x, const Shape& shape) {
  return record("broadcast_to", {x}, x.value().broadcast_to(shape), {},
                [](Backward& pass) { detail::add_broadcast_grad(pass, 0, pass.output_grad()); });
}

Var squeeze(const Var& x, int dim) {
  require(x.dim(dim) == 1, "squeeze: dimension ", dim, " of ", x.shape(), " does not have size 1");
  return reshape(x, x.shape().without(dim));
}

Var unsqueeze(const Var& x, int dim) {
  require(-x.rank() - 1 <= dim && dim <= x.rank(), "unsqueeze: dimension ", dim,
          " is out of range for shape ", x.shape());
  Shape shape = x.shape();
  shape.push_back(1);
  for (int d = x.rank(); d > shape.axis(dim); --d) std::swap(shape[d], shape[d - 1]);
  return reshape(x, shape);
}

std::vector<Var> split(const Var& x, const std::vector<int64_t>& sizes, int dim) {
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  require(total == x.dim(dim), "split: the sizes add up to ", total, ", but dimension ", dim, " of ",
          x.shape(), " has ", x.dim(dim));
  std::vector<Tensor> parts;
  for (int64_t begin = 0; const int64_t size : sizes) {
    detail::note_host_values(size);
    parts.push_back(x.value().slice(dim, begin, begin + size));
    begin += size;
  }
  return record_many("split", {x}, parts, {}, [dim, count = static_cast<int>(parts.size())](Backward& pass) {
    const GradTarget dx = pass.input_grad(0);
    int64_t begin = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t end = begin + pass.output_grad(i).dim(dim);
      GradTarget{dx.tensor.slice(dim, std::exchange(begin, end), end), dx.accumulate}.put(
          pass.output_grad(i));
    }
  });
}

// Without this, a list of one size would be taken for a number.
std::vector<Var> split(const Var& x, std::initializer_list<int64_t> sizes, int dim) {
  return split(x, std::vector(sizes), dim);
}

std::vector<Var> split(const Var& x, int64_t size, int dim) {
  require(size >= 1, "split: the size must be positive, got ", size);
  std::vector<int64_t> sizes(x.dim(dim) / size, size);
  if (x.dim(dim) % size != 0 || sizes.empty()) sizes.push_back(x.dim(dim) % size);
  return split(x, sizes, dim);
}

Var contiguous(const Var& x) {
  return x.value().is_contiguous() ? x : record("contiguous", {x}, x.value().clone(), {}, pass_through);
}

Var cast(const Var& x, DType dtype) {
  if (!is_floating(dtype)) return x.value().to(dtype);  // a constant
  if (x.dtype() == dtype) return x;
  const Tensor y = detail::empty_in_order_of(x.value(), x.shape(), dtype);
  y.copy_from(x.value());
  return record("cast", {x}, y, {}, pass_through);
}

Var concat(const std::vector<Var>& parts, int dim) {
  require(!parts.empty(), "concat: there is nothing to join");
  int64_t total = 0;
  for (const Var& part : parts) {
    require(part.defined() && part.dtype() == parts[0].dtype() && part.device() == parts[0].device(),
            "concat: expected one dtype and device, got ", parts[0].value(), " and ", part.value());
    require(part.rank() == parts[0].rank() && part.shape().without(dim) == parts[0].shape().without(dim),
            "concat: shapes ", parts[0].shape(), " and ", part.shape(), " differ outside dimension ", dim);
    total += part.dim(dim);
  }
  const Var& longest = *std::ranges::max_element(parts, {}, [dim](const Var& part) { return part.dim(dim); });
  const Tensor y =
      detail::empty_in_order_of(longest.value(), longest.shape().with(dim, total), longest.dtype());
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

Var pad(const Var& x, int dim, int64_t before, int64_t after, double value) {
  require(before >= 0 && after >= 0, "pad: the amounts cannot be negative, got ", before, " and ", after,
          "; use slice");
  detail::note_host_values(before);
  const Tensor filler = detail::as_vars("pad", x, value)[1].value();
  return concat(
      {filler.broadcast_to(x.shape().with(dim, before)), x, filler.broadcast_to(x.shape().with(dim, after))},
      dim);
}

Var stack(const std::vector<Var>& parts, int dim) {
  require(!parts.empty(), "stack: there is nothing to join");
  std::vector<Var> layers;
  for (const Var& part : parts) {
    require(part.shape() == parts[0].shape(), "stack: shapes ", parts[0].shape(), " and ", part.shape(),
            " differ");
    layers.push_back(unsqueeze(part, dim));
  }
  return concat(layers, dim);
}

}  // namespace ft
