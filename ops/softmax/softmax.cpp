#include "flashtape/ops/softmax/softmax.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/softmax/formulas.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

// The kernels work along the last dimension.
Var swap_with_last(const Var& x, int dim) {
  return x.shape().axis(dim) == x.rank() - 1 ? x : transpose(x, dim, -1);
}

template <template <class> class Formula>
void backward_from_output(Backward& pass) {
  const Tensor dy = dense(pass.output_grad()), dx = Tensor::like(dy);
  dispatch_floating(dx.dtype(), [&]<class T>() {
    for_each_row(dx, Formula<T>{pass.saved("y").data<T>(), dy.data<T>(), dx.mutable_data<T>()});
  });
  pass.add_grad(0, dx);
}

}  // namespace

Var softmax(const Var& x, const Band& band) {
  require_floating("softmax", x.value());
  require(x.rank() >= 1, "softmax: expected at least one dimension, got a scalar");
  const int64_t rows = x.rank() >= 2 ? x.dim(-2) : 1;
  require(std::max(rows, x.dim(-1)) <= BandedMatrix::kMaxSize,
          "softmax: the last two sizes can be at most 2^29, got ", x.shape());
  const auto matrix = BandedMatrix::make(static_cast<int>(rows), static_cast<int>(x.dim(-1)), band);
  const Tensor in = dense(x.value());
  const Tensor y = Tensor::like(in);
  dispatch_floating(y.dtype(), [&]<class T>() {
    for_each_row(y, SoftmaxForward<T>{matrix, in.data<T>(), y.mutable_data<T>()});
  });
  return record("softmax", {x}, y, {{"y", y}},
                [](Backward& pass) { backward_from_output<SoftmaxBackward>(pass); });
}

Var detail::softmax_along(const Var& x, int dim) {
  return swap_with_last(softmax(swap_with_last(x, dim)), dim);
}

Var log_softmax(const Var& x, int dim) {
  require_floating("log_softmax", x.value());
  const Var rows = swap_with_last(x, dim);
  const Tensor in = dense(rows.value()), y = Tensor::like(in);
  dispatch_floating(y.dtype(), [&]<class T>() {
    for_each_row(y, LogSoftmaxForward<T>{in.data<T>(), y.mutable_data<T>()});
  });
  const auto derivative = [](Backward& pass) { backward_from_output<LogSoftmaxBackward>(pass); };
  return swap_with_last(record("log_softmax", {rows}, y, {{"y", y}}, derivative), dim);
}

// dx = softmax(x) dy.
Var logsumexp(const Var& x, int dim, bool keep_dim) {
  require_floating("logsumexp", x.value());
  const Tensor in = dense(x.value().transpose(dim, -1));
  const Tensor y = Tensor::empty(in.shape().with(-1, 1), in.dtype(), in.device());
  dispatch_floating(y.dtype(), [&]<class T>() {
    for_each_row(in, LogSumExp<T>{in.data<T>(), y.mutable_data<T>()});
  });
  const Var kept = record("logsumexp", {x}, y.transpose(dim, -1), {{"x", x.value()}}, [dim](Backward& pass) {
    pass.add_grad(0, (softmax(pass.saved("x"), dim) * pass.output_grad()).value());
  });
  return keep_dim ? kept : squeeze(kept, dim);
}

}  // namespace ft
