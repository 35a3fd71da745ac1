#include "flashtape/ops/embedding/embedding.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/embedding/kernels.h"
#include "flashtape/ops/index/along.h"

namespace ft {

using namespace detail;

namespace {

// Readies a gradient that has flags, so that these rows can be added to.
void mark_rows(const Tensor& ids, const GradTarget& target, const Tensor& flags) {
  const Tensor& grad = target.tensor;
  if (!target.accumulate) {
    dispatch_floating(grad.dtype(), [&]<class T>() {
      for_used_rows(grad, flags, ClearRows<Real<T>>{grad.mutable_data<Real<T>>()});
    });
    flags.fill(0);
  }
  run(grad.device(),
      Each<MarkRows>{ids.numel(), {ids.data<int32_t>(), flags.numel(), flags.mutable_data<int32_t>()}});
}

constexpr const char* kWhat = "embedding: id";

void embedding_backward(Backward& pass) {
  const auto [target, used_rows] = pass.input_grad_by_rows(0);
  const Shape& size = target.tensor.shape();
  const Tensor &ids = pass.saved("ids"), rows = pass.output_grad().reshape({ids.numel(), size[1]});
  if (used_rows.defined()) mark_rows(ids, target, used_rows);
  const Tensor base = used_rows.defined() || target.accumulate ? target.tensor : Tensor();
  if (rows.device() == Device::cpu || target.tensor.dtype() != DType::f32)
    return add_along(kWhat, target.tensor, base, 0, ids, rows);
  if (!base.defined()) target.tensor.fill(0);
  const Tensor spans = deterministic() ? Tensor::zeros({size[0], 2}, DType::i32, Device::cuda) : Tensor();
  run(Device::cuda, ScatterRows{ids, dense(rows), target.tensor, spans});
}

}  // namespace

Var embedding(const Var& table, const Tensor& ids, std::optional<int64_t> count) {
  require_floating("embedding", table.value());
  require(table.rank() == 2 && ids.dtype() == DType::i32 && ids.numel() < INT_MAX / 2,
          "embedding: expected a table [V, C] and under 2^30 i32 ids, got ", table.value(), " and ", ids);
  const int64_t used = count.value_or(table.dim(0));
  require(0 <= used && used <= table.dim(0), "embedding: ", used, " rows do not fit a table ", table.shape());
  const Tensor column = ids.to(table.device()).contiguous().reshape({ids.numel(), 1});
  Shape shape = ids.shape();
  shape.push_back(table.dim(1));
  const Tensor y = Tensor::empty(shape, table.dtype(), table.device());
  read_along(kWhat, y.reshape({ids.numel(), table.dim(1)}), table.value().slice(0, 0, used), 0, column);
  return record("embedding", {table}, y, {{"ids", column}}, &embedding_backward);
}

}  // namespace ft
