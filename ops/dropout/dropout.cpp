#include "flashtape/ops/dropout/dropout.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/core/host_values.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/dropout/formulas.h"

namespace ft {

using namespace detail;

Var dropout(const Var& x, double probability, const Var& residual) {
  note_host_values(probability);
  require_floating("dropout", x.value());
  require(0 <= probability && probability < 1, "dropout: the probability must be in [0, 1), got ",
          probability);
  if (residual.defined()) {
    require_alike("dropout", x.value(), residual.value());
    require(residual.shape() == x.shape(), "dropout: the residual is ", residual.shape(), ", but x is ",
            x.shape());
  }
  if (probability == 0) return residual.defined() ? x + residual : x;
  const auto threshold = static_cast<uint32_t>(std::min(65535L, std::lround(probability * 65536)));
  const int64_t first_group = ceil_div(random::state().first_sequence * x.shape().numel(1), 8) +
                              (int64_t{random::state().variant} << 48);
  const auto drop = [threshold, first_group, stream = random::next_stream(x.device())](const Tensor& tensor,
                                                                                       const Tensor& added) {
    const Tensor in = dense(tensor);
    Tensor out = Tensor::like(in);
    dispatch_floating(in.dtype(), [&]<class T>() {
      const DropElements<T> formula{stream,
                                    threshold,
                                    first_group,
                                    in.numel(),
                                    in.data<T>(),
                                    added.defined() ? added.data<T>() : nullptr,
                                    out.mutable_data<T>()};
      run_as<T>(in.device(), Each<DropElements<T>>{ceil_div(in.numel(), 8), formula});
    });
    return out;
  };
  const Tensor y = drop(x.value(), residual.defined() ? dense(residual.value()) : Tensor());
  return record("dropout", {x, residual}, y, {}, [drop](Backward& pass) {
    if (pass.needs_grad(0)) pass.add_grad(0, drop(pass.output_grad(), {}));
    pass.add_grad(1, pass.output_grad());
  });
}

}  // namespace ft
