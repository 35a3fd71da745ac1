// Each pass multiplies overlapping windows of a padded tensor by another tensor, and sums.
#include "flashtape/ops/convolution/convolution.h"

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/index/index.h"
#include "flashtape/ops/map/functions.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

// [B, T, C, size]: for each token, itself and those before it, or if `ahead`, those after it.
Tensor windows_of(const Tensor& x, int64_t size, bool ahead) {
  return pad(contiguous(x), 1, ahead ? 0 : size - 1, ahead ? size - 1 : 0).value().windows(1, size);
}

Tensor with_taps(const Tensor& x) { return unsqueeze(x, -1).value(); }

Tensor convolve(const Tensor& x, const Tensor& weight, bool ahead) {
  Tensor y = Tensor::like(x);
  const Tensor windows = windows_of(x, weight.dim(1), ahead);
  const Tensor by_channel = weight.transpose(0, 1).contiguous().transpose(0, 1);
  reduce_into({with_taps(y)}, windows.shape(), Product(), windows, by_channel);
  return y;
}

void convolution_backward(Backward& pass) {
  const Tensor& dy = pass.output_grad();
  const int64_t size = pass.input_shape(1)[1];
  if (pass.needs_grad(0)) {
    const Tensor backwards = (static_cast<double>(size - 1) - Tensor::range(size, dy.device())).value();
    pass.add_grad(0, convolve(dy, index_select(pass.saved("weight"), 1, backwards).value(), /*ahead=*/true));
  }
  if (pass.needs_grad(1))
    pass.add_grad(
        1, sum_of(Product(), pass.input_shape(1), windows_of(pass.saved("x"), size, false), with_taps(dy)));
}

}  // namespace

Var causal_conv(const Var& x, const Var& weight, const Var& bias) {
  require_alike("causal_conv", x.value(), weight.value());
  require(x.rank() == 3 && weight.rank() == 2 && weight.dim(0) == x.dim(2) && weight.dim(1) >= 1,
          "causal_conv: expected x [B, T, C] and a weight [C, K], got ", x.shape(), " and ", weight.shape());
  if (bias.defined()) {
    require_alike("causal_conv", x.value(), bias.value());
    require(bias.shape() == Shape{x.dim(2)}, "causal_conv: the bias is ", bias.shape(), ", but must be ",
            Shape{x.dim(2)});
  }
  const Var y =
      record("causal_conv", {x, weight}, convolve(x.value(), weight.value(), /*ahead=*/false),
             {{"x", for_gradient_of(weight, x.value())}, {"weight", for_gradient_of(x, weight.value())}},
             &convolution_backward);
  return bias.defined() ? y + bias : y;
}

}  // namespace ft
