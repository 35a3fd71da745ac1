#include "flashtape/ops/matmul/grouped.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

Tensor find_starts(const Tensor& groups, int64_t count) {
  Tensor starts = Tensor::empty({count + 1}, DType::i32, groups.device());
  const FindStarts formula{
      IndexCheck("grouped_linear: group", count, groups.device()),
      "grouped_linear: the groups must be in ascending order; sort the rows by group first",
      groups.data<int32_t>(),
      static_cast<int>(groups.numel()),
      static_cast<int>(count),
      starts.mutable_data<int32_t>()};
  run(groups.device(), Each<FindStarts>{std::max(groups.numel(), count + 1), formula});
  IndexCheck::finish();
  return starts;
}

// The CPU multiplies group after group. A dry run knows no sizes, so it plans for one group that has all
// rows.
void multiply_groups(Grouped kind, const Tensor& a, const Tensor& b, const Tensor& starts,
                     const GradTarget& c) {
  if (a.device() == Device::cuda) {
    count_flops(2 * static_cast<double>(a.numel()) * static_cast<double>(c.tensor.dim(-1)));
    return run(Device::cuda, GroupedProduct{kind, dense(a), dense(b), starts, c});
  }
  const auto start = [&](int64_t g) {
    return dry_run() ? std::min<int64_t>(g, 1) * a.dim(0) : starts.data<int32_t>()[g];
  };
  for (int64_t g = 0; g + 1 < starts.numel(); ++g) {
    const auto own = [&](const Tensor& x) { return x.slice(0, start(g), start(g + 1)); };
    if (kind == Grouped::weight_gradient) {
      gemm(transposed(own(a)), own(b), {c.tensor.select(0, g), c.accumulate});
    } else {
      gemm(own(a), kind == Grouped::forward ? transposed(b.select(0, g)) : b.select(0, g), {own(c.tensor)});
    }
  }
}

void grouped_backward(Backward& pass) {
  const Tensor dy = dense(pass.output_grad()), &starts = pass.saved("starts");
  const Tensor dx =
      pass.needs_grad(0) ? Tensor::empty(pass.input_shape(0), dy.dtype(), dy.device()) : Tensor();
  const auto find_dweight = [&] {
    if (!pass.needs_grad(1)) return;
    const GradTarget target = pass.input_grad(1);
    const DType real = accumulator_of(dy.dtype());
    const bool direct = target.tensor.dtype() == real && is_dense(target.tensor);
    const GradTarget sums =
        direct ? target : GradTarget{Tensor::empty(pass.input_shape(1), real, dy.device())};
    multiply_groups(Grouped::weight_gradient, dy, pass.saved("x"), starts, sums);
    if (!direct) target.put(sums.tensor);
  };
  const auto find_dx = [&] {
    if (dx.defined()) multiply_groups(Grouped::input_gradient, dy, pass.saved("weight"), starts, {dx});
  };
  side_by_side(dy.device(), {find_dweight, find_dx});
  pass.add_grad(0, dx);
}

}  // namespace

Var grouped_linear(const Var& x, const Var& weight, const Tensor& groups) {
  require_alike("grouped_linear", x.value(), weight.value());
  require(
      x.rank() == 2 && weight.rank() == 3 && x.dim(1) == weight.dim(2) && weight.dim(0) >= 1 &&
          groups.defined() && groups.dtype() == DType::i32 && groups.shape() == Shape{x.dim(0)} &&
          x.dim(0) < 1 << 30,
      "grouped_linear: expected x [R, in], a weight [G, out, in] and i32 groups [R], with R under 2^30, got ",
      x.shape(), ", ", weight.shape(), " and ", groups);
  // The tensor cores need rows that start on 16 bytes.
  if (x.device() == Device::cuda && size_of(x.dtype()) == 2 && (weight.dim(1) | weight.dim(2)) % 8 != 0) {
    const auto padded = [](const Var& t, int dim) {
      return t.dim(dim) % 8 == 0 ? t : pad(t, dim, 0, 8 - t.dim(dim) % 8);
    };
    return slice(grouped_linear(padded(x, 1), padded(padded(weight, 1), 2), groups), 1, 0, weight.dim(1));
  }
  const Tensor starts = find_starts(groups.to(x.device()).contiguous(), weight.dim(0));
  const Tensor y = Tensor::empty({x.dim(0), weight.dim(1)}, x.dtype(), x.device());
  multiply_groups(Grouped::forward, x.value(), weight.value(), starts, {y});
  return record("grouped_linear", {x, weight}, y,
                {{"x", for_gradient_of(weight, x.value())},
                 {"weight", for_gradient_of(x, weight.value())},
                 {"starts", starts}},
                &grouped_backward);
}

}  // namespace ft
