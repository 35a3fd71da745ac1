#include "flashtape/ops/matmul/normed_linear.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/autograd/recompute.h"
#include "flashtape/ops/matmul/fp8.h"

namespace ft::detail {
namespace {

Var run_layer(const NormedLinear& layer, const Var& x, FewRowsProduct::Neighbours neighbours) {
  const bool halves = neighbours.activation && has_gates(*neighbours.activation);
  const Tensor y =
      Tensor::empty(x.shape().with(-1, layer.weight.dim(0) / (halves ? 2 : 1)), x.dtype(), x.device());
  const Tensor rows = dense(as_rows(x.value()));
  neighbours.norm_weight = dense(layer.norm_weight.value());
  neighbours.epsilon = static_cast<float>(layer.epsilon);
  count_flops(2 * static_cast<double>(rows.dim(0) * layer.weight.value().numel()));
  run(x.device(), FewRowsProduct{rows,
                                 transposed(layer.weight.value()),
                                 y,
                                 layer.bias.defined() ? dense(layer.bias.value()) : Tensor(),
                                 {},
                                 1,
                                 neighbours});
  return record("normed_linear", {x, layer.norm_weight, layer.weight, layer.bias}, y, {}, [](Backward&) {});
}

}  // namespace

bool NormedLinear::takes(const Var& x) const {
  const auto fits = [](const Var& input) {
    return !input.defined() ||
           (input.device() == Device::cuda && input.dtype() == DType::bf16 && !will_need_gradient(input));
  };
  return fits(x) && fits(norm_weight) && fits(weight) && fits(bias) && x.rank() >= 1 &&
         x.value().numel() > 0 && x.dim(-1) == weight.dim(1) && norm_weight.shape() == Shape{x.dim(-1)} &&
         weight.dim(0) % 8 == 0 && !Fp8Products::takes(weight) &&
         FewRowsProduct::takes(as_rows(x.value()), transposed(weight.value()), {x.value()});
}

Var NormedLinear::operator()(const Var& x, std::optional<MlpKind> activation) const {
  return run_layer(*this, x, {.activation = activation});
}

Var NormedLinear::rotated(const Var& x, const Tensor& table, int64_t heads) const {
  return run_layer(*this, x, {.rotations = dense(as_rows(table)), .rotated_heads = static_cast<int>(heads)});
}

}  // namespace ft::detail
