#include "flashtape/ops/softmax/softmax.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/softmax/formulas.h"

namespace ft {

using namespace detail;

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
  return record("softmax", {x}, y, {{"y", y}}, [](Backward& pass) {
    const Tensor dy = dense(pass.output_grad());
    const Tensor dx = Tensor::like(dy);
    dispatch_floating(dx.dtype(), [&]<class T>() {
      for_each_row(dx, SoftmaxBackward<T>{pass.saved("y").data<T>(), dy.data<T>(), dx.mutable_data<T>()});
    });
    pass.add_grad(0, dx);
  });
}

}  // namespace ft
