#include "flashtape/ops/softmax/softmax.h"

#include "flashtape/ops/map/functions.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/softmax/formulas.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

Loops MergeStatistics::of_partials() {
  static constexpr AsStatistics kFormula;
  return compile<2, MergeStatistics>(kFormula);
}

namespace {

// One kernel takes whole rows, which it keeps in cache between its passes. That needs rows which fill a
// vector, and enough of them to fill the device.
bool suits_row_kernel(const Tensor& x, int dim) {
  if (x.shape().axis(dim) != x.rank() - 1) return false;
  const bool on_gpu = x.device() == Device::cuda;
  const int64_t width = x.dim(-1), least_width = on_gpu ? 4 : 32, least_rows = on_gpu ? 128 : 8;
  return x.numel() <= 1 << 16 ||
         (least_width <= width && (width <= 1 << 14 || x.numel() / width >= least_rows));
}

// m and l along `dim`, which they keep.
std::pair<Tensor, Tensor> statistics_along(const Tensor& x, int dim) {
  const Tensor m = empty_in_order_of(x, x.shape().with(dim, 1), accumulator_of(x.dtype()));
  const Tensor l = empty_in_order_of(x, m.shape(), m.dtype());
  reduce_into<MergeStatistics>({m, l}, x.shape(), AsStatistics(), x);
  return {m, l};
}

template <bool kLog>
Var record_softmax(const Var& x, const Tensor& result, int dim) {
  return record(kLog ? "log_softmax" : "softmax", {x}, result, {{"y", result}}, [dim](Backward& pass) {
    const Tensor& y = pass.saved("y");
    if (!suits_row_kernel(y, dim)) {
      const Tensor dy = in_order_of(y, pass.output_grad());
      const Tensor total = empty_in_order_of(y, y.shape().with(dim, 1), accumulator_of(y.dtype()));
      kLog ? reduce_into({total}, y.shape(), kIdentity, dy)
           : reduce_into({total}, y.shape(), Product(), y, dy);
      return pass.add_grad(0, mapped(SoftmaxGradient<kLog>(), y, dy, total));
    }
    const Tensor dy = dense(pass.output_grad()), dx = Tensor::like(dy);
    dispatch_floating(dx.dtype(), [&]<class T>() {
      using Formula = std::conditional_t<kLog, LogSoftmaxBackward<T>, SoftmaxBackward<T>>;
      for_each_row(dx, Formula{y.data<T>(), dy.data<T>(), dx.mutable_data<T>()});
    });
    pass.add_grad(0, dx);
  });
}

Var softmax_of_rows(const Var& x, const Band& band) {
  const int64_t rows = x.rank() >= 2 ? x.dim(-2) : 1;
  require(std::max(rows, x.dim(-1)) <= BandedMatrix::kMaxSize,
          "softmax: the last two sizes can be at most 2^29, got ", x.shape());
  const auto matrix = BandedMatrix::make(static_cast<int>(rows), static_cast<int>(x.dim(-1)), band);
  const Tensor in = dense(x.value());
  const Tensor y = Tensor::like(in);
  dispatch_floating(y.dtype(), [&]<class T>() {
    for_each_row(y, SoftmaxForward<T>{matrix, in.data<T>(), y.mutable_data<T>()});
  });
  return record_softmax<false>(x, y, -1);
}

}  // namespace

Var softmax(const Var& x, const Band& band) {
  require_floating("softmax", x.value());
  require(x.rank() >= 1, "softmax: expected at least one dimension, got a scalar");
  const bool keeps_all = band.lower <= -Band::kUnbounded && band.upper >= Band::kUnbounded;
  return keeps_all ? softmax_along(x, -1) : softmax_of_rows(x, band);
}

Var detail::softmax_along(const Var& x, int dim) {
  require_floating("softmax", x.value());
  if (suits_row_kernel(x.value(), dim)) return softmax_of_rows(x, {});
  const auto [m, l] = statistics_along(x.value(), dim);
  return record_softmax<false>(x, mapped(ScaledExponential(), x.value(), m, mapped(Power(-1), l)), dim);
}

Var log_softmax(const Var& x, int dim) {
  require_floating("log_softmax", x.value());
  if (!suits_row_kernel(x.value(), dim)) {
    const auto [m, l] = statistics_along(x.value(), dim);
    return record_softmax<true>(x, mapped(LogProbability(), x.value(), m, mapped(Activation<Log>(), l)), dim);
  }
  const Tensor in = dense(x.value()), y = Tensor::like(in);
  dispatch_floating(y.dtype(), [&]<class T>() {
    for_each_row(y, LogSoftmaxForward<T>{in.data<T>(), y.mutable_data<T>()});
  });
  return record_softmax<true>(x, y, dim);
}

// dx = softmax(x) dy.
Var logsumexp(const Var& x, int dim, bool keep_dim) {
  require_floating("logsumexp", x.value());
  const auto [m, l] = statistics_along(x.value(), dim);
  const Tensor y =
      map_into(empty_in_order_of(m, m.shape(), x.dtype()), Sum(), m, mapped(Activation<Log>(), l));
  const Var kept = record("logsumexp", {x}, y, {{"x", x.value()}, {"m", m}, {"l", l}}, [](Backward& pass) {
    const Tensor& sums = pass.saved("l");
    const Tensor factor =
        map_into(empty_in_order_of(sums, sums.shape(), sums.dtype()), Quotient(), pass.output_grad(), sums);
    pass.add_grad(0, mapped(ScaledExponential(), pass.saved("x"), pass.saved("m"), factor));
  });
  return keep_dim ? kept : squeeze(kept, dim);
}

}  // namespace ft
