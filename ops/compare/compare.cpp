#include "flashtape/ops/compare/compare.h"

#include "flashtape/ops/map/builtin.h"

namespace ft {

using namespace detail;

namespace {

Tensor scalar(const char* op, double number, DType dtype, Device device) {
  const bool is_whole = number == std::trunc(number) && INT32_MIN <= number && number <= INT32_MAX;
  require(is_floating(dtype) || (dtype == DType::i32 ? is_whole : number == 0 || number == 1), op, ": ",
          number, " is no value of dtype ", dtype, "; convert the tensor to f32");
  return Tensor::full({}, number, dtype, device);
}

template <Relation kRelation>
Tensor compare(const Operand& a, const Operand& b) {
  const std::array<Var, 2> vars = as_vars("comparison", a, b);
  return broadcast_map("comparison", Comparison<kRelation>(), DType::boolean, vars[0], vars[1]);
}

}  // namespace

std::array<Var, 2> detail::as_vars(const char* op, const Operand& a, const Operand& b, Device device) {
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

Tensor operator<(const Operand& a, const Operand& b) { return compare<Relation::less>(a, b); }
Tensor operator<=(const Operand& a, const Operand& b) { return compare<Relation::less_or_equal>(a, b); }
Tensor equal(const Operand& a, const Operand& b) { return compare<Relation::equal>(a, b); }
Tensor not_equal(const Operand& a, const Operand& b) { return compare<Relation::not_equal>(a, b); }

Var where(const Tensor& condition, const Operand& a, const Operand& b) {
  require(condition.defined() && condition.dtype() == DType::boolean,
          "where: expected a bool condition, got ", condition);
  const std::array<Var, 2> vars = as_vars("where", a, b, condition.device());
  return record_elementwise<LibraryCompiler>("where", Choice(), vars[0].dtype(), /*saved=*/1,
                                             Var(condition.to(vars[0].device())), vars[0], vars[1]);
}

}  // namespace ft
