#include "flashtape/ops/compare/compare.h"

#include "flashtape/ops/compare/formulas.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft {

using namespace detail;

namespace {

Tensor scalar(const char* op, double number, DType dtype, Device device) {
  const bool is_whole = number == std::trunc(number) && INT32_MIN <= number && number <= INT32_MAX;
  require(is_floating(dtype) || (dtype == DType::i32 ? is_whole : number == 0 || number == 1), op, ": ",
          number, " is no value of dtype ", dtype, "; convert the tensor to f32");
  return Tensor::full({}, number, dtype, device);
}

// Both operands as Vars of one dtype and device. If both are numbers, that is f32 on `device`.
std::array<Var, 2> as_vars(const char* op, const Operand& a, const Operand& b, Device device = Device::cpu) {
  const Tensor& given = (a.is_number ? b : a).var.value();
  const auto convert = [&](const Operand& x) -> Var {
    if (!x.is_number) return x.var;
    return given.defined() ? scalar(op, x.number, given.dtype(), given.device())
                           : scalar(op, x.number, DType::f32, device);
  };
  const Var x = convert(a), y = convert(b);
  require(x.defined() && y.defined() && x.dtype() == y.dtype() && x.device() == y.device(), op,
          ": expected one dtype and device, got ", x.value(), " and ", y.value());
  return {x, y};
}

Tensor compare(Relation relation, const Operand& a, const Operand& b) {
  constexpr const char* kOp = "comparison";
  const std::array<Var, 2> vars = as_vars(kOp, a, b);
  const std::array inputs{vars[0].value(), vars[1].value()};
  Tensor y = Tensor::empty(broadcast_shapes(kOp, vars[0].shape(), vars[1].shape()), DType::boolean,
                           vars[0].device());
  dispatch(vars[0].dtype(), [&]<class T>() {
    run_as<T>(y.device(), Each<Compare<T>>{y.numel(), {Walk(y, inputs), relation}});
  });
  return y;
}

}  // namespace

Tensor operator<(const Operand& a, const Operand& b) { return compare(Relation::less, a, b); }
Tensor operator<=(const Operand& a, const Operand& b) { return compare(Relation::less_or_equal, a, b); }
Tensor equal(const Operand& a, const Operand& b) { return compare(Relation::equal, a, b); }
Tensor not_equal(const Operand& a, const Operand& b) { return compare(Relation::not_equal, a, b); }

Var where(const Tensor& condition, const Operand& a, const Operand& b) {
  require(condition.defined() && condition.dtype() == DType::boolean,
          "where: expected a bool condition, got ", condition);
  const std::array<Var, 2> vars = as_vars("where", a, b, condition.device());
  const std::array inputs{condition.to(vars[0].device()), vars[0].value(), vars[1].value()};
  const Shape shape = broadcast_shapes("where", condition.shape(),
                                       broadcast_shapes("where", vars[0].shape(), vars[1].shape()));
  const Tensor y = Tensor::empty(shape, vars[0].dtype(), vars[0].device());
  dispatch(y.dtype(), [&]<class T>() {
    run_as<T>(y.device(), Each<Choose<T>>{y.numel(), {Walk(y, inputs)}});
  });
  return record("where", {vars[0], vars[1]}, y, {{"condition", inputs[0]}}, [](Backward& pass) {
    const Tensor &chosen = pass.saved("condition"), &dy = pass.output_grad();
    if (pass.needs_grad(0)) add_broadcast_grad(pass, 0, where(chosen, dy, 0).value());
    if (pass.needs_grad(1)) add_broadcast_grad(pass, 1, where(chosen, 0, dy).value());
  });
}

}  // namespace ft
