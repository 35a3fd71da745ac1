#include "flashtape/ops/embedding/embedding.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/embedding/kernels.h"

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

}  // namespace

// Threads split the columns, so that no two add to one element.
void ScatterRows::cpu() const {
  dispatch_floating(dy.dtype(), [&]<class T>() {
    const int64_t count = dy.dim(0);
    const int64_t width = dy.dim(1);
    const auto* id = ids.data<int32_t>();
    const T* from = dy.data<T>();
    auto* to = dtable.mutable_data<Real<T>>();
    parallel_for(ceil_div(width, 16), 16 * count, [&](int64_t begin, int64_t end) {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 16 * begin; j < std::min(16 * end, width); ++j) {
          to[id[i] * width + j] += widen(from[i * width + j]);
        }
      }
    });
  });
}

Tensor detail::gather_rows(const char* what, const Tensor& table, const Tensor& ids, int64_t count) {
  const Tensor rows = dense(table);
  Shape shape = ids.shape();
  shape.push_back(table.dim(1));
  Tensor y = Tensor::empty(shape, table.dtype(), table.device());
  dispatch_floating(y.dtype(), [&]<class T>() {
    for_each_row(y, GatherRows<T>{IndexCheck(what, count, y.device()), rows.data<T>(), ids.data<int32_t>(),
                                  y.mutable_data<T>()});
  });
  IndexCheck::finish();
  return y;
}

void detail::scatter_rows(const Tensor& rows, const Tensor& ids, const GradTarget& target,
                          const Tensor& used_rows) {
  const Shape& size = target.tensor.shape();
  const Device device = rows.device();
  const bool direct = target.tensor.dtype() == accumulator_of(rows.dtype());
  const Tensor sums = direct ? target.tensor : Tensor::empty(size, DType::f32, device);
  if (used_rows.defined()) {
    mark_rows(ids, target, used_rows);
  } else if (!direct || !target.accumulate) {
    sums.fill(0);
  }
  const Tensor spans =
      device == Device::cuda && deterministic() ? Tensor::zeros({size[0], 2}, DType::i32, device) : Tensor();
  run(device, ScatterRows{ids, dense(rows).reshape({ids.numel(), size[1]}), sums, spans});
  if (!direct) target.put(sums);
}

Var detail::take_rows(const char* op, const char* what, const Var& table, const Tensor& ids, int64_t count) {
  const Tensor indices = ids.to(table.device()).contiguous();
  return record(op, {table}, gather_rows(what, table.value(), indices, count), {{"ids", indices}},
                [](Backward& pass) {
                  const auto [target, used_rows] = pass.input_grad_by_rows(0);
                  scatter_rows(pass.output_grad(), pass.saved("ids"), target, used_rows);
                });
}

Var embedding(const Var& table, const Tensor& ids, std::optional<int64_t> count) {
  require_floating("embedding", table.value());
  require(table.rank() == 2 && ids.dtype() == DType::i32 && ids.numel() < INT_MAX / 2,
          "embedding: expected a table [V, C] and under 2^30 i32 ids, got ", table.value(), " and ", ids);
  const int64_t used = count.value_or(table.dim(0));
  require(0 <= used && used <= table.dim(0), "embedding: ", used, " rows do not fit a table ", table.shape());
  return take_rows("embedding", "embedding: id", table, ids, used);
}

}  // namespace ft
