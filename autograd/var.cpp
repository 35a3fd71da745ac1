#include "flashtape/autograd/var.h"

#include "flashtape/core/storage.h"

namespace ft {

detail::Leaf& detail::for_writing(const std::shared_ptr<Leaf>& leaf) {
  if (leaf->value.storage()->outlives_dry_run())
    undo_after_dry_run([leaf, before = *leaf] { *leaf = before; });
  return *leaf;
}

GradTarget detail::grad_target(const std::shared_ptr<Leaf>& leaf, bool marks_rows) {
  const Tensor& value = for_writing(leaf).value;
  if (!leaf->grad.defined())
    leaf->grad = Tensor::empty(value.shape(), accumulator_of(value.dtype()), value.device(), Role::gradient);
  if (!marks_rows && leaf->used_rows.defined()) leaf->used_rows.fill(1);
  return {leaf->grad, std::exchange(leaf->has_grad, true)};
}

Var Var::with_origin(Tensor value, detail::Origin origin) {
  Var result(std::move(value));
  result.origin_ = std::move(origin);
  return result;
}

Var Var::parameter(Tensor value) {
  require_floating("parameter", value);
  const auto leaf = std::make_shared<detail::Leaf>();
  leaf->value = std::move(value);
  return with_origin({}, {leaf});
}

const Tensor& Var::grad() const {
  require(origin_.leaf != nullptr, "grad: only parameters keep a gradient; make one with Var::parameter");
  require(!origin_.leaf->frozen, "grad: '", origin_.leaf->name, "' is frozen, so it has no gradient");
  if (const GradTarget target = detail::grad_target(origin_.leaf); !target.accumulate) target.tensor.fill(0);
  return origin_.leaf->grad;
}

void Var::zero_grad() const {
  if (origin_.leaf) detail::for_writing(origin_.leaf).has_grad = false;
}

}  // namespace ft
