#include "flashtape/ops/rotary/rotary.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/rotary/formulas.h"

namespace ft {

using namespace detail;

namespace {

Tensor turn(const Tensor& input, const Tensor& table, int turned, int direction) {
  const Tensor x = dense(input);
  Tensor y = Tensor::like(x);
  const auto heads = static_cast<int>(x.dim(2)), half = static_cast<int>(x.dim(3) / 2);
  dispatch_floating(x.dtype(), [&]<class T>() {
    const auto launch = [&]<int V>() {
      const RotatePairs<T, V> formula{heads,
                                      turned,
                                      half,
                                      table.numel() / table.dim(-1),
                                      Real<T>(direction),
                                      x.data<T>(),
                                      table.data<Real<T>>(),
                                      y.mutable_data<T>()};
      run_as<T>(x.device(), Each<RotatePairs<T, V>>{x.numel() / (2 * V), formula});
    };
    half % 8 == 0 ? launch.template operator()<8>() : launch.template operator()<1>();
  });
  return y;
}

}  // namespace

Tensor rotary_table(const Tensor& positions, int64_t dim, double theta, DType dtype) {
  require(positions.defined() && positions.dtype() == DType::i32 && dim >= 2 && dim % 2 == 0 && theta > 0,
          "rotary_table: expected i32 positions, an even head size and a positive theta, got ", positions,
          ", ", dim, " and ", theta);
  const Tensor at = positions.contiguous();
  Shape shape = at.shape();
  shape.push_back(dim);
  Tensor table = Tensor::empty(shape, accumulator_of(dtype), at.device());
  dispatch_floating(dtype, [&]<class T>() {
    using R = Real<T>;
    run_as<R>(at.device(),
              Each<RotaryTable<R>>{table.numel() / 2,
                                   {dim / 2, theta, at.data<int32_t>(), table.mutable_data<R>()}});
  });
  return table;
}

// A rotation's transpose is the rotation back.
Var rotate(const Var& x, const Tensor& table, std::optional<int64_t> heads) {
  require_floating("rotate", x.value());
  require(x.rank() == 4 && x.dim(3) >= 2 && x.dim(3) % 2 == 0 && x.shape().numel(2) < 1 << 30,
          "rotate: expected x [B, T, H, D] with D even, got ", x.shape());
  const Shape each = x.shape().without(2);
  require(table.defined() && table.dtype() == accumulator_of(x.dtype()) && table.device() == x.device() &&
              (table.shape() == each || table.shape() == each.with(0, 1) || table.shape() == each.without(0)),
          "rotate: a table of ", table, " does not fit x, ", x.value());
  const int64_t turned = heads.value_or(x.dim(2));
  require(0 <= turned && turned <= x.dim(2), "rotate: cannot turn ", turned, " heads of ", x.shape());
  const Tensor rows = dense(table);
  return record("rotate", {x}, turn(x.value(), rows, static_cast<int>(turned), 1), {{"table", rows}},
                [turned](Backward& pass) {
                  pass.add_grad(0,
                                turn(pass.output_grad(), pass.saved("table"), static_cast<int>(turned), -1));
                });
}

}  // namespace ft
